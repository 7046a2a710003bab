"""The long search: python -m tests.random_layers --programs 5000 --seed 1"""

import argparse
import ast
import collections
import sys
import time
from itertools import islice

import jax

import conftest  # noqa: F401  (the devices, and quick compilation)

from .checking import check
from .programs import features, resolve, ways_to_batch
from .shrinking import shrink
from .strategies import WAYS, distinct_programs

CLEAR_EVERY = 250
"""Each compiled program holds memory mappings, of which a process may have only so many."""


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.random_layers", description=__doc__)
    parser.add_argument("--programs", type=int, default=5000, help="how many to draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--way", choices=WAYS, help="only this way to batch")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="stop after so long")
    parser.add_argument("--shrink", type=float, default=20, help="seconds for each kind of failure")
    parser.add_argument("--verbose", action="store_true", help="print every program's verdict")
    parser.add_argument("--replay", type=ast.literal_eval, help="run this one program instead")
    return parser.parse_args()


def search(programs, arguments):
    """Counts by heading. Failures are printed as they are found, and the first of a kind shrunk."""
    counts = collections.defaultdict(collections.Counter)
    deadline = time.monotonic() + 60 * arguments.minutes
    for number, program in enumerate(programs, 1):
        verdict = check(program)
        counts["Programs"][verdict.outcome] += 1
        if arguments.verbose:
            print(f"{verdict.outcome}\t{verdict.kind}\t{program}", flush=True)
        if verdict.outcome == "agrees":
            options, root = resolve(program)
            counts["Agreeing, by way to batch"].update(ways_to_batch(root))
            counts["Agreeing, by feature"].update(features(options, root))
        elif verdict.outcome == "documented error":
            counts["Documented errors"][verdict.kind] += 1
        elif verdict.outcome == "fails":
            counts["Failures"][verdict.kind] += 1
            print(f"FAILS {verdict.kind}\n  {program}", flush=True)
            if counts["Failures"][verdict.kind] == 1:
                program, verdict = shrink(program, verdict, arguments.shrink)
                print(f"SHRUNK {verdict.kind}\n  {program}\n{verdict.details}", flush=True)
        if number % CLEAR_EVERY == 0:
            jax.clear_caches()
            print(f"After {number}: {dict(counts['Programs'])}", flush=True)
        if time.monotonic() > deadline:
            break
    return counts


def main():
    arguments = parse_arguments()
    jax.config.update("jax_traceback_in_locations_limit", 0)
    programs = [arguments.replay]
    if arguments.replay is None:
        programs = islice(distinct_programs(arguments.seed, arguments.way), arguments.programs)
    counts = search(programs, arguments)
    print(f"\nJAX {jax.__version__}, seed {arguments.seed}, {time.process_time():.0f} s of CPU")
    for heading, counter in counts.items():
        print(f"\n{heading}")
        for name, count in sorted(counter.items()):
            print(f"{count:7}  {name}")
    return 1 if counts["Failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
