#!/usr/bin/env bash
# Test the `tfio` extra, whose old TensorFlow needs an environment of its own.
set -euo pipefail
cd "$(dirname "$0")/.."
VENV=.venv-tfio scripts/setup.sh tfio,test
exec .venv-tfio/bin/pytest tests/backends/test_in_graph.py "$@"
