#!/usr/bin/env bash
# Installs the last commit as a newcomer would, outside the checkout, and runs the demo each time.
set -euo pipefail
checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export XDG_CACHE_HOME=$work/cache PIP_NO_CACHE_DIR=1

"${PYTHON:-python3}" -m venv venv
git clone -q "$checkout" clone
venv/bin/pip install -q build
venv/bin/python -m build --sdist --outdir . clone >/dev/null

check() { # whether the CUDA kernels are expected
  rm -f ./*.whl
  venv/bin/pip wheel -q --no-deps ./*.tar.gz
  for source in ./*.whl ./*.tar.gz "git+file://$checkout"; do
    venv/bin/pip install -q "$source"
    venv/bin/univfast info --json | grep "\"cuda_kernels\": $1" >/dev/null
    venv/bin/univfast demo --out demo >/dev/null 2>demo.log || { cat demo.log && false; }
    test -s demo/report.html
    echo "The demo runs from $source; CUDA kernels: $1"
    venv/bin/pip uninstall -q -y univfast
    rm -rf demo cache/univfast
  done
}

if command -v nvcc >/dev/null; then check true; fi
while nvcc=$(command -v nvcc); do
  PATH=$(tr : '\n' <<<"$PATH" | grep -vxF "$(dirname "$nvcc")" | paste -sd :)
done
check false
