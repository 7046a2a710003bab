"""The long search: python -m tests.random_functions --programs 10000 --seed 1"""

import argparse
import ast
import collections
import sys
import time

import jax

import conftest  # noqa: F401  (the devices, and quick compilation)

from .checking import shrink
from .programs import Program
from .strategies import TOOLS, endless_programs
from .worker import Worker


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.random_functions", description=__doc__)
    parser.add_argument("--programs", type=int, default=10_000, help="how many that JAX accepts")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=TOOLS, help="only these ways")
    parser.add_argument("--no-shrink", action="store_true", help="print failures as they are")
    parser.add_argument("--verbose", action="store_true", help="print every program's verdict")
    parser.add_argument("--replay", type=ast.literal_eval, help="run this one program instead")
    return parser.parse_args()


def main():
    options, worker = parse_arguments(), Worker()
    programs = endless_programs(options.seed, options.tools)
    counts, by_tool = collections.Counter(), collections.Counter()
    for program in [Program(*options.replay)] if options.replay else programs:
        start = time.monotonic()
        verdict = worker.check(program)
        counts[verdict.outcome] += 1
        if verdict.outcome == "agrees":
            by_tool.update([program.tool, *["optimised"] * program.optimised])
        if options.verbose:
            seconds, remark = time.monotonic() - start, verdict.details[-80:]
            print(f"{verdict.outcome}\t{seconds:.2f}\t{tuple(program)}\t{remark!r}", flush=True)
        if verdict.outcome == "fails":
            if not options.no_shrink:
                program = shrink(program, worker.check)
                verdict = worker.check(program)
            print(f"FAILS {tuple(program)}\n{verdict.details}", flush=True)
        if counts.total() % 250 == 0:
            print(dict(counts), flush=True)
        if counts.total() - counts["JAX refuses"] >= options.programs:
            break
    print(f"JAX {jax.__version__}, seed {options.seed}: {dict(counts)}\nAgreeing: {dict(by_tool)}")
    print(f"In a tight room: {dict(worker.seen)}")
    return bool(counts["fails"])


if __name__ == "__main__":
    sys.exit(main())
