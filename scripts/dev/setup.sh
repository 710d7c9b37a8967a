#!/usr/bin/env bash
# Install the checkout, editable and with the given extras, into .venv or VENV. PYTHON chooses the interpreter.
set -euo pipefail
cd "$(dirname "$0")/../.."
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
  if ! "$venv/bin/pip" install --quiet --editable ".[$extras]"; then
    echo "That failed on $("$venv/bin/python" -V). If a package has no build for it yet, delete $venv and name" \
      "an older Python, as in: PYTHON=python3.12 scripts/demo.sh" >&2
    exit 3
  fi
  cp setup.cfg "$stamp"
fi
