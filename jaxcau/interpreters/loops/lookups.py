"""Turns `table[t]`, where `t` counts the steps of a scan, into a scan over `table`.

    scan(lambda c, t: f(c, table[t]), xs=arange(n))   ->   scan(f, xs=table)

The scan can then be cut along its steps together with the table. The same goes for a carry of which
each step touches only its own row, such as a recording or the gradient of that table: it becomes an
input and a stacked output.

In the new body one *row* stands for the table. It keeps the table's axes, so each access is the
same equation as before, at position 0.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxcau.interpreters.graph.nodes import Graph, Node, Reader, Value
from jaxcau.interpreters.loops.copying import Rewritten, Scan, rewritten
from jaxcau.interpreters.ways.way import other_axes
from jaxcau.jaxprs.lists import split_at
from jaxcau.jaxprs.shardings import spec_of, with_length, zeros_of

_READS = "dynamic_slice", "gather"
_KEEP_ONE_NUMBER = "broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "pvary"


class _Count(NamedTuple):
    """An integer that is `first + stride * i` at index `i` of the scanned axis."""

    first: int
    stride: int


@dataclasses.dataclass(frozen=True)
class _Access:
    """An equation that reads or writes one row of its first operand."""

    axis: int
    count: _Count
    position: int
    """That of the operand which has the index."""


@dataclasses.dataclass(frozen=True)
class _Table:
    """An input of the body that is touched a row at a time."""

    value: Value
    axis: int
    count: _Count
    nodes: dict[Node, int | None]
    """Those that work on the row, each with the position of its index if it has one."""


def scan_over_tables(graph: Graph, small: float) -> Rewritten | None:
    """For the tables of more than `small` bytes."""
    instead, notes = {}, []
    for scan in (Scan.of(node) for node in graph.nodes if node.name == "scan"):
        large = {x for x in scan.body.inputs if x.nbytes > small and not any(spec_of(x.aval))}
        counts = _counts(scan) if large else {}
        tables = [
            _Table(node.inputs[0], found.axis, found.count, {node: found.position})
            for node in scan.body.nodes
            if node.name in _READS and node.inputs[0] in large.intersection(scan.inner.constants)
            if (found := _access(node, counts, scan.length))
        ]
        for table in (_carried_table(scan, x, counts) for x in scan.inner.carries if x in large):
            if table and all(table.nodes.keys().isdisjoint(other.nodes) for other in tables):
                tables.append(table)
        if tables:
            instead[scan.node] = functools.partial(_run, scan, tables)
            notes.append(f"scans over {tables[0].value} in scan at {scan.node.user_line()}")
    return rewritten(graph, instead, notes)


# Which integers count the steps


def _counts(scan: Scan) -> dict[Value, _Count]:
    """The values of the body that are one integer, and are known at every step."""
    known: dict[Value, _Count | None] = {}
    for outer, inner in zip(scan.outer.constants, scan.inner.constants, strict=True):
        known[inner] = _constant(outer)
    for outer, inner in zip(scan.outer.xs, scan.inner.xs, strict=True):
        known[inner] = _along_first_axis(outer) if inner.size == 1 else None
    for outer, old, new in zip(
        scan.outer.carries, scan.inner.carries, scan.new_carries, strict=True
    ):
        node, first = new.producer, _constant(outer)
        if (
            first
            and node
            and node.name == "add"
            and node.inputs[0] is old
            and (step := _constant(node.inputs[1]))
        ):
            last = first.first + step.first * (scan.length - 1)
            is_reversed = scan.node.params["reverse"]
            known[old] = (
                _Count(last, -step.first) if is_reversed else _Count(first.first, step.first)
            )
    counts = {x: count for x, count in known.items() if count and _fits(x, count, scan.length)}
    for node in scan.body.nodes:
        operands = [counts.get(value) or _constant(value) for value in node.inputs]
        if (count := _apply(node, operands, scan.length)) and _fits(
            node.outputs[0], count, scan.length
        ):
            counts[node.outputs[0]] = count
    return {value: count for value, count in counts.items() if value.size == 1}


def _constant(value: Value) -> _Count | None:
    number = value.number() if value.size == 1 and value.nbytes else None
    is_integer = bool(value.nbytes) and jnp.issubdtype(value.aval.dtype, jnp.integer)
    return _Count(int(number), 0) if number is not None and is_integer else None


def _along_first_axis(value: Value) -> _Count | None:
    """For one integer at each step: an `arange`, or a count that a scan has stacked."""
    node, length = value.producer, value.shape[0]
    if not node or value.size != length:
        return None
    if node.name == "scan":
        scan = Scan.of(node)
        return _counts(scan).get(scan.ys[value]) if value in scan.ys else None
    if node.name == "iota":
        count: _Count | None = _Count(0, 1) if node.params["dimension"] == 0 else None
    elif node.name in (*_KEEP_ONE_NUMBER, "add", "sub", "mul", "neg"):
        operands = (_along_first_axis(x) if x.size > 1 else _constant(x) for x in node.inputs)
        count = _apply(node, list(operands), length)
    else:
        count = None
    return count if count and _fits(value, count, length) else None


def _apply(node: Node, operands: Sequence[_Count | None], length: int) -> _Count | None:
    match node.name, operands:
        case name, [_Count() as x] if name in _KEEP_ONE_NUMBER:
            return x
        case "neg", [_Count() as x]:
            return _Count(-x.first, -x.stride)
        case "add", [_Count() as x, _Count() as y]:
            return _Count(x.first + y.first, x.stride + y.stride)
        case "sub", [_Count() as x, _Count() as y]:
            return _Count(x.first - y.first, x.stride - y.stride)
        case "mul", [_Count() as x, _Count() as y] if not (x.stride and y.stride):
            return _Count(x.first * y.first, x.first * y.stride + y.first * x.stride)
        case "lt", [_Count() as x, _Count(bound, 0)] if min(_ends(x, length)) >= bound:
            return _Count(0, 0)  # This is how `table[t]` asks whether `t` is negative.
        case "select_n", [_Count(0, 0), x, _]:
            return x
    return None


def _ends(count: _Count, length: int) -> tuple[int, int]:
    return count.first, count.first + count.stride * (length - 1)


def _fits(value: Value, count: _Count, length: int) -> bool:
    """Whether the dtype of `value` holds the count at every step."""
    if not value.nbytes or not jnp.issubdtype(value.aval.dtype, jnp.integer):
        return bool(value.nbytes) and value.aval.dtype == jnp.bool_ and count == (0, 0)
    limits = jnp.iinfo(value.aval.dtype)
    return all(limits.min <= end <= limits.max for end in _ends(count, length))


# Which arrays are touched a row at a time


def _access(node: Node, counts: dict[Value, _Count], length: int) -> _Access | None:
    table, numbers = node.inputs[0], node.params.get("dimension_numbers")
    # Each axis along which it takes one entry, and the position of the operand with its index.
    if node.name == "dynamic_slice":
        places = [(axis, axis + 1) for axis, n in enumerate(node.params["slice_sizes"]) if n == 1]
    elif node.name == "dynamic_update_slice":
        places = [(axis, axis + 2) for axis, n in enumerate(node.inputs[1].shape) if n == 1]
    elif node.name == "gather" and numbers and not numbers.operand_batching_dims:
        places = [(a, 1) for a in numbers.start_index_map if node.params["slice_sizes"][a] == 1]
    elif node.name in ("scatter", "scatter-add") and numbers and not numbers.operand_batching_dims:
        kept = other_axes(table.ndim, numbers.inserted_window_dims)
        widths = dict(
            zip(kept, (node.inputs[2].shape[a] for a in numbers.update_window_dims), strict=True)
        )
        places = [(a, 1) for a in numbers.scatter_dims_to_operand_dims if widths.get(a, 1) == 1]
    else:
        return None
    for axis, position in places:
        count = counts.get(node.inputs[position])
        if (
            count
            and abs(count.stride) == 1
            and all(0 <= end < table.shape[axis] for end in _ends(count, length))
        ):
            return _Access(axis, count, position)
    return None


def _carried_table(scan: Scan, carry: Value, counts: dict[Value, _Count]) -> _Table | None:
    """If each step changes and reads only its own row of `carry`."""
    # All the other rows of these are those of the carry.
    versions: set[Value] = {carry}
    nodes: dict[Node, int | None] = {}
    rows: set[tuple[int, _Count]] = set()

    def is_access(node: Node) -> bool:
        if (found := _access(node, counts, scan.length)) and versions.isdisjoint(node.inputs[1:]):
            nodes[node] = found.position
            rows.add((found.axis, found.count))
        return node in nodes

    def is_zero_elsewhere(value: Value) -> bool:
        node, number = value.producer, value.number()
        if number is not None or not node or value in versions:
            return number is not None and number == 0
        if node.name == "add_any" and all(map(is_zero_elsewhere, node.inputs)):
            nodes[node] = None
            return True
        return node.name not in _READS and is_access(node) and is_zero_elsewhere(node.inputs[0])

    for node in (node for node in scan.body.nodes if not versions.isdisjoint(node.inputs)):
        others = [value for value in node.inputs if value not in versions]
        if (
            node.name in ("add", "add_any")
            and len(others) == 1
            and others[0].shape == carry.shape
            and is_zero_elsewhere(others[0])
        ):
            nodes[node] = None
        elif not is_access(node):
            return None
        versions.update(() if node.name in _READS else node.outputs)
    returned = [number for number, value in enumerate(scan.body.outputs) if value in versions]
    if len(rows) != 1 or returned != [scan.inner.carries.index(carry)]:
        return None
    return _Table(carry, *rows.pop(), nodes)


# The new scan


def _run(scan: Scan, tables: Sequence[_Table], read: Reader) -> list[Array]:
    given = dict(zip(scan.body.inputs, read(scan.node.inputs), strict=True))
    carried = [table for table in tables if table.value in scan.inner.carries]
    is_kept = [all(table.value is not x for table in carried) for x in scan.inner.carries]
    state: list[Any] = [
        given[x] if keeps else None for x, keeps in zip(scan.inner.carries, is_kept, strict=True)
    ]

    def step(carry: list[Any], slices: Any) -> tuple[list[Any], Any]:
        rows = [
            {table.value: jnp.expand_dims(x, table.axis)}
            for table, x in zip(tables, slices[1], strict=True)
        ]
        instead = {
            node: functools.partial(_on_row, node, table, own)
            for table, own in zip(tables, rows, strict=True)
            for node in table.nodes
        }
        constants = (given[value] for value in scan.inner.constants)
        new, ys = split_at(
            scan.body.run(*constants, *carry, *slices[0], instead=instead), len(carry)
        )
        final = dict(zip(scan.inner.carries, scan.new_carries, strict=True))
        written = [
            own[final[t.value]].squeeze(t.axis)
            for t, own in zip(tables, rows, strict=True)
            if t in carried
        ]
        return [x if keeps else None for x, keeps in zip(new, is_kept, strict=True)], (ys, written)

    windows = [_window(given[table.value], table, scan.length) for table in tables]
    xs = [given[value] for value in scan.inner.xs], windows
    last, (ys, written) = lax.scan(step, state, xs, *scan.options)
    for table, new in zip(carried, written, strict=True):
        last[scan.inner.carries.index(table.value)] = _put_back(given[table.value], table, new)
    return [*last, *ys]


def _on_row(node: Node, table: _Table, rows: dict[Value, Array], read: Reader) -> list[Any]:
    """Runs `node` on the row. Its whole result is made too, unless that needs the carry."""
    position, operands = table.nodes[node], read(node.inputs)
    whole = list(operands)
    for number in [0] if position else [0, 1]:
        value = node.inputs[number]
        operands[number] = (
            rows[value] if value in rows else zeros_of(with_length(value.aval, table.axis, 1))
        )
    if position:
        operands[position] = jnp.zeros_like(operands[position])
    results = node.bind(*operands)
    if node.name in _READS:
        return results
    rows[node.outputs[0]] = results[0]
    return [None] if any(x is None for x in whole) else node.bind(*whole)


def _window(x: Array, table: _Table, length: int) -> Array:
    """The rows that the steps touch, in their order, along the first axis."""
    first = min(_ends(table.count, length))
    x = jnp.moveaxis(lax.slice_in_dim(x, first, first + length, 1, table.axis), table.axis, 0)
    return x if table.count.stride > 0 else lax.rev(x, [0])


def _put_back(x: Array, table: _Table, rows: Array) -> Array:
    first, length = min(_ends(table.count, len(rows))), x.shape[table.axis]
    rows = jnp.moveaxis(rows if table.count.stride > 0 else lax.rev(rows, [0]), 0, table.axis)
    if rows.shape == x.shape:
        return rows
    ends = (0, first), (first + rows.shape[table.axis], length)
    before, after = (lax.slice_in_dim(x, *own, 1, table.axis) for own in ends)
    return lax.concatenate([before, rows, after], table.axis)
