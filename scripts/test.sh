#!/usr/bin/env bash
# Install what is needed, then run pytest with any arguments.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/dev/setup.sh tensorflow,torch,jax,dali,lightning,huggingface,monai,medical,codecs,sentencepiece,ray,s3,dev
scripts/dev/install_nnunet.sh
exec .venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
