"""Finds out whether a jaxpr contains pooling, at any depth."""

import weakref
from typing import NamedTuple

from jax.extend import core

from jaxcau.jaxprs import compat, known
from jaxcau.jaxprs.compat import AnyJaxpr
from jaxcau.jaxprs.tracing import inner_jaxprs
from jaxcau.primitives.call import layer_cau_p
from jaxcau.primitives.guards import keep_shared_p
from jaxcau.primitives.index import index_p
from jaxcau.primitives.pool import pool_p
from jaxcau.primitives.probe import probe_p
from jaxcau.primitives.running_sum import running_sum_p
from jaxcau.primitives.segment_sum import segment_sum_p
from jaxcau.primitives.whole import whole_p

_pooling_primitives = {pool_p, whole_p, index_p, running_sum_p, segment_sum_p}


def register_pooling_primitive(primitive: core.Primitive) -> None:
    """Declare that `primitive` looks at other examples.

    Chunked maps, object stacks, `strict` and the checks for a missing batch then treat it as
    pooling.
    """
    _pooling_primitives.add(primitive)


class Contents(NamedTuple):
    """What a jaxpr or an equation contains, as far as batching is concerned."""

    pools: bool = False
    """Some result depends on the other examples. Drawing a key for each does not count."""
    pools_in_branch: bool = False
    """It does so inside a `cond` or a `while_loop`."""
    reads_labels: bool = False
    """Some batching rule will ask whether an axis is the batch."""


_known: weakref.WeakKeyDictionary[AnyJaxpr, Contents] = weakref.WeakKeyDictionary()


def contents_of(jaxpr: AnyJaxpr) -> Contents:
    """The union of the contents of the jaxpr's equations. It is cached."""
    contents = _known.get(jaxpr)
    if contents is None:
        contents = _known[jaxpr] = _union(list(map(contents_of_equation, jaxpr.eqns)))
    return contents


def contents_of_equation(eqn: core.JaxprEqn) -> Contents:
    if eqn.primitive in _pooling_primitives:
        draws_key = eqn.primitive is index_p and bool(eqn.invars)
        return Contents(pools=not draws_key, reads_labels=True)
    inner = _union(list(map(contents_of, inner_jaxprs(eqn))))
    outer = Contents(
        pools_in_branch=inner.pools and known.name_of(eqn) in (compat.COND, compat.WHILE),
        reads_labels=eqn.primitive in (layer_cau_p, keep_shared_p, probe_p),
    )
    return _union([inner, outer])


def _union(contents: list[Contents]) -> Contents:
    return Contents(*map(any, zip(*contents, strict=True)))
