#!/usr/bin/env bash
# Installs Treadle as a stranger would, outside the checkout: from the wheel in dist/, with the newest and with the oldest
# dependencies that it allows, and from the last commit by a git URL. Each has to do the main job, and to be small.
# `make check-install` builds the wheel from the sdist and runs this.
set -euo pipefail
source=$(realpath "$(dirname "$0")/..")
wheel=$(ls "$source"/dist/treadle-*manylinux*.whl)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

check() {
  local name=$1 megabytes
  # The path has the checkout's tests and benchmarks, and not its src/.
  PYTHONPATH=$source "$name/bin/python" -m tests.main_job
  ls "$name"/lib/python*/site-packages/treadle/{py.typed,backends/cpu/_native.pyi}
  megabytes=$(du -s --block-size=1MB "$name" | cut -f1)
  echo "$name: it does the main job, and takes $megabytes MB"
  test "$megabytes" -lt 250
}

for name in newest oldest git; do python3 -m venv "$name"; done

# With only binaries allowed, no compiler can be involved.
newest/bin/pip install --quiet --only-binary :all: "$wheel"
check newest

# pip cannot choose the oldest versions, and uv can.
"$source/.venv-dist/bin/uv" pip install --quiet --python oldest --resolution lowest-direct -r "$source/pyproject.toml"
oldest/bin/pip install --quiet --no-deps "$wheel"
check oldest

git/bin/pip install --quiet "git+file://$source"
check git
