"""The errors and warnings that the manual documents, each with the programs that may meet it."""

import re
from collections.abc import Callable
from typing import NamedTuple

from .evaluation import RULES


class Documented(NamedTuple):
    name: str
    message: str
    applies: Callable

    def covers(self, error, root):
        return bool(re.search(self.message, str(error))) and any(map(self.applies, root.walk()))


def _needs_batch(node):
    return any(below.pools for below in node.walk())


def _declines_its_only_axis(node):
    is_call = node.kind in ("layer", "hook", "batch_norm", "whole")
    return is_call and node.met_ambiguous_axis and not node.batch and _needs_batch(node)


def _pools_across_predicates(node):
    """A call under a per-example cond, whose batch is not wholly inside that cond."""
    if node.kind != "example_cond" or not node.axes:
        return False
    outside = {axis.name for axis in node.axes}
    return any(
        not call.batch or outside & {axis.name for axis in call.batch}
        for call in node.walk()
        if call.pools or (call.kind == "layer" and _needs_batch(call))
    )


def _only_a_rule_pools_over_a_cut(node):
    return node.kind == "pool_in_rule" and any(axis.is_cut for axis in node.batch)


def _is_collective_in_a_rule(node):
    """JAX may trace a derivative rule once the vmap around it has ended, and unbound its name."""
    if node.kind != "collective":
        return False
    named = [above for above in node.above if above.flag("name") == "own"][-1]
    between = node.above[node.above.index(named) :]
    return bool(named.derivatives) and any(above.kind in RULES for above in between)


def _meets_others_on_an_outer_cut(node):
    """Whether anything below `node` needs the other examples of a chunked axis above it."""
    cuts = {axis.name for axis in node.axes if axis.is_cut}
    return any(axis.name in cuts for below in node.walk() for axis in below.meeting_axes)


ERRORS = [
    Documented("no batch", "pools, but has no batch", _declines_its_only_axis),
    Documented("per-example cond", "is per example|has no batch", _pools_across_predicates),
    Documented("pooling only in a rule", "only in a custom deriv", _only_a_rule_pools_over_a_cut),
    Documented("JAX: a collective in a late rule", "unbound axis name", _is_collective_in_a_rule),
]
WARNINGS = [
    Documented(
        "pooling in a custom derivative",
        "pooling inside custom_.* runs on the whole batch",
        lambda node: node.kind in RULES and _meets_others_on_an_outer_cut(node),
    ),
    Documented(
        "pooling in an inner chunked map",
        "pooling inside chunk_loop.* runs on the whole batch",
        lambda node: node.flag("chunk") and _meets_others_on_an_outer_cut(node),
    ),
    Documented(
        "pooling in an inner shard_map",
        "pooling inside shard_map.* runs on the whole batch",
        lambda node: node.kind == "shard_map" and _meets_others_on_an_outer_cut(node),
    ),
    Documented(
        "estimated memory",
        "memory_limit is applied to an estimate",
        lambda node: node.flag("memory_limit") and node.axes,
    ),
]
