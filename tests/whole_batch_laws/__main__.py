"""The long search: python -m tests.whole_batch_laws --programs 1000 --seed 1"""

import argparse
import ast
import collections
import sys

import jax

import conftest  # noqa: F401  (the devices, and quick compilation)

from .checking import check, shrink
from .programs import Program, draw


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.whole_batch_laws", description=__doc__)
    parser.add_argument("--programs", type=int, default=1000, help="how many to draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--replay", type=ast.literal_eval, help="run this one program instead")
    options = parser.parse_args()
    programs = [draw(f"{options.seed} {number}") for number in range(options.programs)]
    counts = collections.Counter()
    for program in [Program(*options.replay)] if options.replay else programs:
        outcome, _ = check(program)
        counts[outcome] += 1
        if outcome == "fails":
            program = shrink(program)
            print(f"FAILS {tuple(program)}\n{check(program)[1]}", flush=True)
        if counts.total() % 25 == 0:
            jax.clear_caches()  # A process may have only so many memory mappings.
            print(dict(counts), flush=True)
    print(f"JAX {jax.__version__}, seed {options.seed}: {dict(counts)}")
    return bool(counts["fails"])


if __name__ == "__main__":
    sys.exit(main())
