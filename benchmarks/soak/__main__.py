import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import soak
from benchmarks.soak.growth import growth, tenths
from benchmarks.soak.run import Options, run

parser = argparse.ArgumentParser(description=soak.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--requests", type=int, default=Options.requests)
parser.add_argument("--rounds", type=int, default=Options.rounds, help="Each ends with a reading. A multiple of 10.")
parser.add_argument("--clients", type=int, default=Options.clients)
parser.add_argument("--seed", type=int, default=Options.seed)
parser.add_argument(
    "--guests",
    choices=["real", "tiny", "none"],
    default=Options.guests,
    help="The models that come and go. With none, no model's leaving ever trims the heap or ends a child process.",
)
parser.add_argument("--folder", type=Path, help="A new folder for the models, caches and logs, which is then kept.")
arguments = vars(parser.parse_args())
folder, options = arguments.pop("folder"), Options(**arguments)
if options.rounds % 10 or not 0 < options.rounds <= options.requests:
    parser.error("--rounds must be a multiple of 10, and at most --requests")

with tempfile.TemporaryDirectory() as temporary:
    report = run(options, folder or Path(temporary))
faults = report.faults + growth(report.readings) + [f"there were no {name}" for name in report.unused_mechanisms]
print(json.dumps({"outcomes": report.outcomes, "mechanisms": report.mechanisms}, indent=1))
for measure, (highest, *medians) in tenths(report.readings).items():
    print(f"{measure}: at most {highest:g} in the first tenth, then", *(f"{each:g}" for each in medians))
print(*faults or ["passed"], sep="\n")
raise SystemExit(bool(faults))
