"""The errors and warnings that the manual documents, and the programs that may or must get each."""

import re
from collections.abc import Callable
from typing import NamedTuple

from .programs import OWN_LAYERS, RULES


class Documented(NamedTuple):
    name: str
    message: str
    applies: Callable
    """Whether this node may cause it."""
    is_promised: Callable = lambda node: False
    """Whether this node must. Every node's output reaches the program's, and JAX traces and lowers
    both branches of a cond, so only pooling in a derivative rule can be dead code."""

    def covers(self, error, root):
        return bool(re.search(self.message, str(error))) and any(map(self.applies, root.walk()))


def promised(root):
    """An error that the program must raise, or None. It may meet another one first."""
    return next((error for error in ERRORS if any(map(error.is_promised, root.walk()))), None)


def _may_pool(node):
    return any(below.pools for below in node.walk())


def _surely_pools(node):
    return any(below.pools and below.kind != "pool_in_rule" for below in node.walk())


def _declines_its_only_axis(pools):
    def applies(node):
        is_call = node.kind in (*OWN_LAYERS, "whole")
        return is_call and node.met_ambiguous_axis and not node.batch and pools(node)

    return applies


def _calls_in_branch(node, pools):
    if node.kind != "example_cond":
        return []
    return [call for call in node.walk() if (call.pools or call.kind == "layer") and pools(call)]


def _may_pool_across_predicates(node):
    """A call under a per-example cond reaches an axis outside it that could be its batch."""
    undecided = any(axis.role is None for axis in node.axes)
    outside = {axis.name for axis in node.axes}
    return any(
        outside & {axis.name for axis in call.batch} or (undecided and not call.batch)
        for call in _calls_in_branch(node, _may_pool)
    )


def _pools_across_predicates(node):
    """The predicate differs along a batch axis of a call in the branch."""
    differs = {axis.name for axis in node.axes if not axis.shared_x}
    calls = _calls_in_branch(node, _surely_pools)
    return any(axis.name in differs for call in calls for axis in call.batch)


def _leaves_state_unpooled(node):
    return node.kind == "unpooled_state"


def _only_a_rule_pools_over_kinds(node):
    kinds = {above.path for above in node.above if above.flag("via") == "objects"}
    return node.kind == "pool_in_rule" and any(axis.name in kinds for axis in node.batch)


def _is_collective_in_a_rule(node):
    """JAX may trace a derivative rule once the vmap around it has ended, and unbound its name."""
    if node.kind != "collective":
        return False
    named = [above for above in node.above if above.flag("name") == "own"][-1]
    return bool(named.derivatives) and any(above.kind in RULES for above in node.up_to(named))


ERRORS = [
    Documented(
        "no batch",
        "pools, but has no batch",
        _declines_its_only_axis(_may_pool),
        _declines_its_only_axis(_surely_pools),
    ),
    Documented(
        "per-example cond",
        "is per example|has no batch",
        _may_pool_across_predicates,
        _pools_across_predicates,
    ),
    Documented("unpooled state", "carry\\(\\)", _leaves_state_unpooled, _leaves_state_unpooled),
    Documented("pooling only in a rule", "only in a custom deriv", _only_a_rule_pools_over_kinds),
    Documented("JAX: a collective in a late rule", "unbound axis name", _is_collective_in_a_rule),
]
WARNINGS = [
    Documented(
        "estimated memory",
        "memory_limit is applied to an estimate",
        lambda node: node.flag("memory_limit") and node.is_under("shard_map"),
    ),
]
