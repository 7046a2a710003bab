"""Shrinking a failing program by editing its tree.

A trial costs a compilation, so there is time for dozens. Hypothesis's own shrinker wants thousands.
"""

import time

from .checking import check
from .programs import LEAVES, is_valid


def shrink(program, verdict, seconds, check=check):
    """The smallest program found in the time that fails like `program`, and its verdict."""
    deadline, tried = time.monotonic() + seconds, set()
    while True:
        for candidate in _simpler_programs(program):
            if time.monotonic() > deadline:
                return program, verdict
            if repr(candidate) in tried or not is_valid(candidate):
                continue
            tried.add(repr(candidate))
            found = check(candidate)
            if found[:2] == verdict[:2]:
                program, verdict = candidate, found
                break
        else:
            return program, verdict


def _simpler_programs(program):
    options, tree = program
    for edit in (_fewer_nodes, _fewer_options):
        for simpler in _everywhere(edit, tree):
            yield options, simpler
        for simpler in _without_one(options):
            yield simpler, tree
    if " of " in (options.get("derivative") or ""):
        for first_order in options["derivative"].split(" of "):
            yield options | {"derivative": first_order}, tree


def _everywhere(edit, node):
    yield from edit(node)
    for i in range(2, len(node)):
        for child in _everywhere(edit, node[i]):
            yield *node[:i], child, *node[i + 1 :]


def _fewer_nodes(node):
    yield from node[2:]
    if node[0] in LEAVES and node[0] != "affine":
        yield "affine", {}
        if node[0] != "pool":
            yield "pool", {}


def _fewer_options(node):
    kind, options, *children = node
    for simpler in _without_one(options):
        yield kind, simpler, *children


def _without_one(options):
    for name in options:
        yield {key: value for key, value in options.items() if key != name}
