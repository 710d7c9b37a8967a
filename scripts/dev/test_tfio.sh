#!/usr/bin/env bash
# Test the `tfio` extra, whose old TensorFlow needs an environment of its own.
set -euo pipefail
cd "$(dirname "$0")/../.."

# Build files and compiled kernels stay apart from those of .venv, which CI sets up at the same time.
mkdir -p .venv-tfio
printf '[egg_info]\negg_base = .venv-tfio\n' > .venv-tfio/build.cfg
DIST_EXTRA_CONFIG=$PWD/.venv-tfio/build.cfg VENV=.venv-tfio scripts/dev/setup.sh tfio,test
export NUMBA_CACHE_DIR=$PWD/.venv-tfio/numba
exec .venv-tfio/bin/pytest tests/backends/test_in_graph.py "$@"
