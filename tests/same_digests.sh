#!/usr/bin/env bash
# The last step of `make emulate`: runs each build of same_bits, which prints "DIGEST ISA" for every ISA that it can run.
# Fails unless every run succeeds, every expected ISA is there, and all digests are the same.
set -euo pipefail

# run PLACE "EXPECTED ISAS" COMMAND...
run() {
  local place=$1 expected=$2 lines
  shift 2
  lines=$("$@") || { echo "the run on $place failed" >&2; exit 1; }
  for isa in $expected; do
    grep -Eq "^[0-9a-f]{16} $isa\$" <<<"$lines" || { echo "no digest for $isa on $place" >&2; exit 1; }
  done
  sed "s/\$/ on $place/" <<<"$lines" | tee -a build/digests
}

: >build/digests
run "the host" "portable avx2" build/host/same_bits
run "SIMDe" "avx512_vnni amx" build/simde/same_bits
run "Nehalem" "portable" qemu-x86_64 -cpu Nehalem build/host/same_bits
run "Arm" "portable neon_dotprod neon_i8mm" qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu build/arm/same_bits
[ "$(cut -d' ' -f1 build/digests | sort -u | wc -l)" = 1 ] || { echo "the digests differ" >&2; exit 1; }
