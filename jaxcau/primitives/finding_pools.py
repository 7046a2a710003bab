"""What a jaxpr asks of the batch."""

import weakref
from typing import Any, NamedTuple

from jax.extend import core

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
    """Declare that `primitive` looks at other examples, so that no check passes it over."""
    _pooling_primitives.add(primitive)


class Contents(NamedTuple):
    pools: bool = False
    """Some result depends on the other examples. Drawing a key for each does not count."""
    pools_in_branch: bool = False
    """It does so inside a `cond` or a `while_loop`."""
    reads_labels: bool = False
    """Some batching rule will ask whether an axis is the batch."""


_known: weakref.WeakKeyDictionary[Any, Contents] = weakref.WeakKeyDictionary()


def contents_of(jaxpr: Any) -> Contents:
    contents = _known.get(jaxpr)
    if contents is None:
        contents = _known[jaxpr] = _union(list(map(contents_of_equation, jaxpr.eqns)))
    return contents


def contents_of_equation(eqn: core.JaxprEqn) -> Contents:
    if eqn.primitive in _pooling_primitives:
        draws_key = eqn.primitive is index_p and bool(eqn.invars)
        return Contents(pools=not draws_key, reads_labels=True)
    inner = _union(list(map(contents_of, inner_jaxprs(eqn))))
    own = Contents(
        pools_in_branch=inner.pools and eqn.primitive.name in ("cond", "while"),
        reads_labels=eqn.primitive in (layer_cau_p, keep_shared_p, probe_p),
    )
    return _union([inner, own])


def _union(contents: list[Contents]) -> Contents:
    return Contents(*map(any, zip(*contents, strict=True)))
