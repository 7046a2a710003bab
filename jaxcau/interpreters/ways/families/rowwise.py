"""`rowwise_p` wraps code that treats each row by itself, and its parameters say where they are."""

from collections.abc import Iterable

from jax import Array

from jaxcau.interpreters.graph.nodes import Node, Value
from jaxcau.interpreters.ways.chunks import Piece, as_part
from jaxcau.interpreters.ways.families.reductions import widened
from jaxcau.interpreters.ways.way import SUMMED, Way, rule_for
from jaxcau.jaxprs.lists import select
from jaxcau.primitives.rowwise import call_rows


@rule_for("rowwise")
def rowwise(node: Node) -> Iterable[Way]:
    function, sample = node.params["function"], node.sample
    assert sample is not None
    has_rows = [axis is not None for axis in function.in_axes]
    from_rows = sample.reached_from(select(sample.inputs, has_rows))

    def part_of_sum(piece: Piece, y: Array, value: Value) -> Array:
        # A cotangent that does not depend on the rows is the same for any batch, and counts once.
        return widened(y) if value in from_rows else as_part(y, piece.chunk)

    def apply(piece: Piece, *operands: Array) -> list[Array]:
        results = call_rows(*operands, **node.params)
        return [
            y if axis is not None else part_of_sum(piece, y, value)
            for y, axis, value in zip(results, function.out_axes, sample.outputs, strict=True)
        ]

    results = [SUMMED if axis is None else axis for axis in function.out_axes]
    yield Way(function.in_axes, results, apply, needs_plain_rows=not function.is_resizable)
