"""The numbers in an array of indices that depends on no argument, found without running JAX."""

from collections.abc import Callable

import numpy as np

from jaxcau.interpreters.graph.nodes import Node, Value
from jaxcau.jaxprs.tracing import is_tracer

_MOST_ELEMENTS, _MOST_DEPTH = 2**24, 24


def _broadcast(node: Node, x: np.ndarray) -> np.ndarray:
    lengths = dict(zip(node.params["broadcast_dimensions"], x.shape, strict=True))
    return x.reshape([lengths.get(axis, 1) for axis in range(node.outputs[0].ndim)])


def _divide(node: Node, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.sign(x) * np.sign(y) * (abs(x) // abs(y)) if x.dtype.kind in "iu" else x / y


_RULES: dict[str, Callable[..., np.ndarray]] = {
    "add": lambda _, x, y: x + y,
    "sub": lambda _, x, y: x - y,
    "mul": lambda _, x, y: x * y,
    "div": _divide,
    "floor": lambda _, x: np.floor(x),
    "lt": lambda _, x, y: x < y,
    "select_n": lambda _, which, *cases: np.choose(which.astype(int), cases),
    "convert_element_type": lambda _, x: x,
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda node, *xs: np.concatenate(xs, node.params["dimension"]),
    "iota": lambda node: np.indices(node.params["shape"], sparse=True)[node.params["dimension"]],
}


def indices_in(value: Value, depth: int = _MOST_DEPTH) -> np.ndarray | None:
    """None if they are not known. Where they come from floats, XLA's may differ by one."""
    node, dtype = value.producer, getattr(value.aval, "dtype", None)
    if not (isinstance(dtype, np.dtype) and 0 < value.size <= _MOST_ELEMENTS and depth > 0):
        return None
    if node is None:
        is_known = value.constant is not None and not is_tracer(value.constant)
        return np.asarray(value.constant).astype(dtype) if is_known else None
    if node.name not in _RULES:
        return None
    operands: list[np.ndarray] = []
    for source in node.inputs:
        if (x := indices_in(source, depth - 1 - len(operands))) is None:
            return None
        operands.append(x)
    with np.errstate(all="ignore"):
        return np.broadcast_to(_RULES[node.name](node, *operands), value.shape).astype(dtype)


def exact_indices_in(value: Value) -> np.ndarray | None:
    """The same, if no float went into them."""

    def has_floats(x: Value) -> bool:
        sources = x.producer.inputs if x.producer else ()
        return x.aval.dtype.kind not in "iub" or any(map(has_floats, sources))

    indices = indices_in(value)
    return None if indices is None or has_floats(value) else indices
