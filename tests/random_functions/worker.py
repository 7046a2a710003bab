"""Checking programs in a process of their own, so that a search outlives a crash or a hang."""

import collections
import faulthandler
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import jax

import conftest  # noqa: F401  (the devices, and quick compilation)

from .checking import Verdict, check, compile_whole, suits_the_interpreter
from .tools import SEEN

# Each compiled program holds memory mappings, of which a process may have only so many.
PROGRAMS_PER_PROCESS = 150
MOST_SECONDS = 300


def _check_in_time(*args):
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
    SEEN.clear()
    verdict = check(*args)
    faulthandler.cancel_dump_traceback_later()
    return verdict, SEEN


def _start(is_optimised):
    context = multiprocessing.get_context("spawn")
    options = {"max_tasks_per_child": PROGRAMS_PER_PROCESS}
    return ProcessPoolExecutor(1, context, _configure, [is_optimised], **options)


def _configure(is_optimised):
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if is_optimised:  # XLA reads the flags for quick compilation only once.
        os.environ["XLA_FLAGS"] = ""


class Worker:
    def __init__(self):
        self._pools = {flag: _start(flag) for flag in (False, True)}
        self.seen = collections.Counter()

    def check(self, program, may_interpret=True):
        try:
            verdict, seen = self._run(_check_in_time, program, may_interpret)
        except BrokenProcessPool:
            if may_interpret and suits_the_interpreter(program):  # It aborts on a few.
                return self.check(program, False)
            try:
                self._run(compile_whole, program)
            except BrokenProcessPool:
                return Verdict("JAX refuses", "XLA aborts on the function itself.")
            return Verdict("fails", f"The process crashed, or took over {MOST_SECONDS} s.")
        self.seen += seen
        return verdict

    def _run(self, function, program, *args):
        try:
            return self._pools[program.optimised].submit(function, program, *args).result()
        except BrokenProcessPool:
            self._pools[program.optimised] = _start(program.optimised)
            raise
