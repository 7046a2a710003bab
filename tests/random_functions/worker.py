"""Checking programs in a process of their own, so that a search outlives a crash or a hang."""

import faulthandler
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import jax

import conftest  # noqa: F401  (the devices, and quick compilation)

from .checking import Verdict, check

# Each compiled program holds memory mappings, of which a process may have only so many.
PROGRAMS_PER_PROCESS = 150
MOST_SECONDS = 300


def _check_in_time(program):
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
    return check(program)


def _start():
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _configure, max_tasks_per_child=PROGRAMS_PER_PROCESS)


def _configure():
    jax.config.update("jax_traceback_in_locations_limit", 0)


class Worker:
    def __init__(self):
        self._pool = _start()

    def check(self, program):
        try:
            return self._pool.submit(_check_in_time, program).result()
        except BrokenProcessPool:
            self._pool = _start()
        if program.compiles:
            return Verdict("fails", f"The process crashed, or took over {MOST_SECONDS} s.")
        return self.check(program._replace(compiles=True))  # The interpreter aborts on a few.
