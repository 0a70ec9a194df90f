"""Fuzzes Treadle's parsers with atheris, one after another. `make fuzz` installs what it needs, and runs it on Linux.

    python -m tests.fuzz [--seconds 60] [TARGET ...]
    python -m tests.fuzz TARGET --replay FILE

A target's inputs and findings are kept under build/fuzz, so a run goes on from where the one before it ended.
"""

import argparse
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.fuzz.target import outcome_of
from tests.fuzz.targets import TARGETS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--seconds", type=float, default=60, help="of processor time, for each target")
    parser.add_argument("--output", type=Path, default=Path("build/fuzz"))
    parser.add_argument("--replay", type=Path, metavar="FILE", help="runs one input, and needs no atheris")
    # libFuzzer ends the process that it runs in, so each target has a child, and the parent cleans up after it.
    parser.add_argument("--child-in", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.targets) - TARGETS.keys():
        parser.error(f"there is no target {min(unknown)}")
    if args.child_in:
        from tests.fuzz.campaign import Campaign

        (name,) = args.targets
        Campaign(name, args.child_in, args.output / name, args.seconds).run()
    failed = []
    for name in args.targets or TARGETS:
        with tempfile.TemporaryDirectory() as folder:
            if args.replay:
                with closing(TARGETS[name](Path(folder))) as target:
                    print(f"{name}: {outcome_of(target, args.replay.read_bytes()) or 'accepted'}")
                continue
            options = ["--child-in", folder, "--seconds", str(args.seconds), "--output", args.output]
            if subprocess.run([sys.executable, "-m", "tests.fuzz", name, *options]).returncode:
                failed.append(name)
    return f"there are findings for {', '.join(failed)}; see {args.output}" if failed else 0


sys.exit(main())
