#!/usr/bin/env bash
# Runs the programs of tests/native, which the Makefile has built, in each place that is named. same_bits prints
# "DIGEST ISA" for every ISA that it can run.
# Fails unless every run succeeds, every expected ISA is there, and all digests are the same.
set -euo pipefail

fail() {
  echo "$1" >&2
  exit 1
}

: >build/digests
for place in "$@"; do
  folder=build/$place expected="portable avx2" emulator=() suffix=
  case $place in
    nehalem) folder=build/host expected=portable emulator=(qemu-x86_64 -cpu Nehalem) ;;
    arm) expected="portable neon_dotprod neon_i8mm" emulator=(qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu) ;;
    windows) emulator=(env WINEPREFIX="$PWD/build/wine" WINEDEBUG=-all wine) suffix=.exe ;;
    simde) expected="avx512_vnni amx" ;;
  esac
  for check in platform threads same_bits; do
    lines=$("${emulator[@]}" "$folder/$check$suffix" | tr -d '\r') || fail "$check failed on $place"
  done
  for isa in $expected; do
    grep -Eq "^[0-9a-f]{16} $isa\$" <<<"$lines" || fail "no digest for $isa on $place"
  done
  sed "s/\$/ on $place/" <<<"$lines" | tee -a build/digests
done
[ "$(cut -d' ' -f1 build/digests | sort -u | wc -l)" = 1 ] || fail "the digests differ"
