#!/usr/bin/env bash
# Install nnU-Net's loader and transforms, which tests and benchmarks compare with, into .venv or VENV.
# Its own requirements would bring torchvision, which does not load beside the CPU build of torch. The loader needs none.
set -euo pipefail
cd "$(dirname "$0")/../.."
pip=("${VENV:-.venv}/bin/pip" install --quiet --no-warn-conflicts)
"${pip[@]}" blosc2 connected-components-3d imagecodecs pandas scikit-image scikit-learn seaborn SimpleITK tqdm
"${pip[@]}" --no-deps 'nnunetv2==2.8.*' acvl_utils batchgenerators batchgeneratorsv2 dynamic-network-architectures
