#!/usr/bin/env bash
# Strict mypy on the source. It needs a staged tree to see feedline/ and preprocess/ as one package.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
cp -R "$root/feedline" "$stage/feedline"
cp -R "$root/preprocess" "$stage/feedline/preprocess"
cp -R "$root/scripts" "$stage/scripts"
cd "$stage"
options=(--config-file "$root/pyproject.toml" --cache-dir "$root/.mypy_cache")
mypy "${options[@]}" -p feedline
mypy "${options[@]}" scripts/*.py scripts/dev/*.py scripts/benchmarks/*.py scripts/benchmarks/{comparisons,doctor_cases}
