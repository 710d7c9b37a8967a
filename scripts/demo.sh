#!/usr/bin/env bash
# Install what is needed, then run `feedline demo` with any arguments.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/dev/setup.sh" tensorflow
exec "$root/.venv/bin/feedline" demo "$@"
