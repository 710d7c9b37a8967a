#!/usr/bin/env bash
# Install the checkout, editable and with the given extras, into .venv or VENV. PYTHON chooses the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."
extras=${1:-tensorflow}
python=${PYTHON:-python3}
venv=${VENV:-.venv}

if [ ! -x "$venv/bin/pip" ]; then
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "feedline needs Python 3.11 or newer. Name one, as in: PYTHON=python3.12 scripts/demo.sh" >&2
    exit 3
  fi
  "$python" -m venv "$venv"
fi

stamp="$venv/installed-$extras"
if ! cmp -s setup.cfg "$stamp"; then
  echo "Installing feedline[$extras] into $venv; the first time takes a few minutes." >&2
  "$venv/bin/pip" install --quiet --editable ".[$extras]"
  cp setup.cfg "$stamp"
fi
