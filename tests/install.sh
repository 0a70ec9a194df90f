#!/usr/bin/env bash
# Installs Treadle as a stranger would, outside the checkout: from the wheel in dist/, from the sdist there, and from
# the last commit by a git URL. Each has to answer a question. `make check-install` builds dist/ and runs this.
set -euo pipefail
source=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

check() {
  local name=$1
  shift
  python3 -m venv "$name"
  "$name/bin/pip" install --quiet "$@"
  "$name/bin/treadle" generate HuggingFaceTB/SmolLM2-135M-Instruct -q q8 --chat --temperature 0 \
    "What is the capital of France?" | grep Paris
  echo "$name: installed in $(du -sm "$name" | cut -f1) MB, and it answers"
}

# With only binaries allowed, no compiler can be involved.
check wheel --only-binary :all: "$source"/dist/treadle-*manylinux*.whl
test "$(du -sm wheel | cut -f1)" -lt 250
test ! -e wheel/lib/python*/site-packages/torch
ls wheel/lib/python*/site-packages/treadle/{py.typed,backends/cpu/_native.pyi}
check sdist "$source"/dist/treadle-*.tar.gz
check git "git+file://$source"
