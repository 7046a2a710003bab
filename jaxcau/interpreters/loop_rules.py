"""The rules of `chunk_loop_p`. Each transforms the bodies and binds another loop."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

from jaxcau.interpreters.loop import ROWS, Loop, Result, chunk_loop_p, effects_of_loop, trace_bodies
from jaxcau.interpreters.loop_lowering import run_loop
from jaxcau.jaxprs import compat
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.compiling import run_compiled
from jaxcau.jaxprs.effects import axis_names, has_side_effects, without_debug_effects
from jaxcau.jaxprs.lists import reject, scatter, select, split_at, substitute
from jaxcau.jaxprs.mapping import Axis, Dim, dims_of, register_batching, vmap_flat
from jaxcau.jaxprs.rewriting import silence
from jaxcau.jaxprs.tracing import all_equations, run
from jaxcau.primitives.axes import PartialBatchError
from jaxcau.primitives.contents import contents_of
from jaxcau.primitives.pool import tangent_sums
from jaxcau.primitives.reductions import SUM
from jaxcau.rules.transpose import are_linear
from jaxcau.rules.zeros import are_nonzero, has_tangent, reached_outputs, with_zeros

Values = Sequence[Any]
Bodies = tuple[Jaxpr, ...]


def _derive(
    function: Callable[..., Values],
    bodies: Sequence[Jaxpr],
    loop: Loop,
    operands: Values,
    has_rows: Sequence[bool],
) -> tuple[Bodies, list[Any], Loop]:
    """The loop whose bodies are `function(old body, *chunk)`, and its operands."""
    by_size = dict(zip(loop.chunking.sizes, bodies, strict=True))
    new_bodies, operands, has_rows = trace_bodies(
        lambda size, *chunk: function(by_size[size], *chunk), operands, has_rows, loop.chunking
    )
    return new_bodies, operands, dataclasses.replace(loop, has_rows=has_rows)


def _sums_or_rows(has_rows: Sequence[bool]) -> tuple[Result, ...]:
    return tuple(ROWS if rows else Result(SUM) for rows in has_rows)


def _prune(bodies: Bodies, loop: Loop, used: Sequence[bool]) -> tuple[Bodies, Loop, list[bool]]:
    """The loop without its unused outputs, and which operands it still needs."""
    needs = [pe.dce_jaxpr(compat.bare(body), used)[1] for body in bodies]
    needed = [any(flags) for flags in zip(*needs, strict=True)]
    pruned = tuple(
        compat.close(pe.dce_jaxpr(compat.bare(body), used, instantiate=needed)[0])
        for body in bodies
    )
    results = tuple(result for result, flags in loop.by_result(used) if any(flags))
    has_rows = tuple(select(loop.has_rows, needed))
    return pruned, dataclasses.replace(loop, has_rows=has_rows, results=results), needed


def _for_whole_results(loop: Loop, flags: Sequence[bool]) -> list[bool]:
    """The parts of a reduction go together: if one is flagged, all are."""
    return [any(own) for _, own in loop.by_result(flags) for _ in own]


def loop_jvp(primals: Values, tangents: Values, *, bodies: Bodies, loop: Loop) -> Any:
    """The tangent of any total is a sum over the chunks, each of which is computed again."""
    outputs = chunk_loop_p.bind(*primals, bodies=bodies, loop=loop)
    varied = are_nonzero(tangents)
    inexact = [has_tangent(aval) for aval in bodies[0].out_avals]
    is_total = [not rows for rows in loop.out_has_rows]

    def push_forward(body: Jaxpr, *args: Any) -> list[Any]:
        xs, totals, dxs = split_at(args, len(primals), sum(is_total))
        ys, push = jax.linearize(
            lambda *own: run(body, *substitute(xs, varied, own)), *select(xs, varied)
        )
        dys = scatter(inexact, select(push(*dxs), inexact))
        by_output = list(zip(scatter(is_total, totals), ys, dys, strict=True))
        terms: list[Any] = []
        for (reduction, _), own in loop.by_result(by_output):
            own_totals, parts, d_parts = zip(*own, strict=True)
            if reduction is None or reduction == SUM:
                terms += d_parts
            else:
                terms += tangent_sums(reduction, own_totals, parts, d_parts, ())
        return select(
            [jnp.zeros_like(y) if t is None else t for y, t in zip(ys, terms, strict=True)], inexact
        )

    new_bodies, operands, new_loop = _derive(
        push_forward,
        list(map(_for_second_run, bodies)),
        loop,
        [*primals, *select(outputs, is_total), *select(tangents, varied)],
        [*loop.has_rows, *[False] * sum(is_total), *select(loop.has_rows, varied)],
    )
    new_loop = dataclasses.replace(
        new_loop,
        results=_sums_or_rows(select(loop.out_has_rows, inexact)),
        progress=loop.progress and f"{loop.progress}, derivative",
    )
    is_tangent = [False] * (len(operands) - sum(varied)) + [True] * sum(varied)
    reached = reached_outputs(new_bodies[0], is_tangent)
    out_tangents = []
    if any(reached):
        new_bodies, new_loop, needed = _prune(new_bodies, new_loop, reached)
        out_tangents = chunk_loop_p.bind(
            *select(operands, needed), bodies=new_bodies, loop=new_loop
        )
    return outputs, with_zeros(outputs, substitute(inexact, inexact, reached), out_tangents)


def _for_second_run(body: Jaxpr) -> Jaxpr:
    quiet = silence(body)
    if has_side_effects(without_debug_effects(quiet.effects)):
        for eqn in all_equations(quiet):
            if eqn.primitive.name == "io_callback":
                raise NotImplementedError(
                    "A chunked map computes each chunk again for its derivative, which would "
                    "repeat an io_callback. Call it outside the map, or use jax.pure_callback."
                )
    return quiet


def loop_transpose(cotangents: Values, *operands: Any, bodies: Bodies, loop: Loop) -> Values:
    """Cutting into chunks and joining them are transposes, and so are sharing and summing."""
    linear, nonzero = are_linear(operands), are_nonzero(cotangents)
    if not any(nonzero):
        return [None] * len(operands)
    for result, flags in loop.by_result(nonzero):
        if any(flags) and result.reduction not in (None, SUM):
            raise TypeError(f"Pooling by {result.reduction} is not linear, and has no transpose.")

    def pull_back(body: Jaxpr, *args: Any) -> Values:
        known, chunk_cotangents = split_at(args, len(linear) - sum(linear))
        xs = scatter([not flag for flag in linear], known)

        def linear_function(*own: Any) -> list[Any]:
            return select(run(body, *substitute(xs, linear, own)), nonzero)

        transposed = jax.linear_transpose(linear_function, *select(body.in_avals, linear))
        try:
            return transposed(chunk_cotangents)
        except NameError as error:
            if "unbound axis name" in str(error):
                raise PartialBatchError from error
            raise

    new_bodies, new_operands, new_loop = _derive(
        pull_back,
        bodies,
        loop,
        [*reject(operands, linear), *select(cotangents, nonzero)],
        [*reject(loop.has_rows, linear), *select(loop.out_has_rows, nonzero)],
    )
    new_loop = dataclasses.replace(new_loop, results=_sums_or_rows(select(loop.has_rows, linear)))
    return scatter(linear, chunk_loop_p.bind(*new_operands, bodies=new_bodies, loop=new_loop))


def batch_loop(
    axis: Axis, values: Values, dims: Sequence[Dim], *, bodies: Bodies, loop: Loop
) -> Any:
    """vmap(loop(body)) = loop(vmap(body)), with the new axis behind the rows."""
    is_visible = contents_of(bodies[0]).reads_labels or axis.name in axis_names(bodies[0])
    if all(dim is None for dim in dims) and not is_visible:
        outputs = chunk_loop_p.bind(*values, bodies=bodies, loop=loop)
        return outputs, [None] * len(outputs)
    in_dims = [
        None if d is None else int(rows) for d, rows in zip(dims, loop.has_rows, strict=True)
    ]
    operands = [
        x if old is None else jnp.moveaxis(x, old, int(rows))
        for x, old, rows in zip(values, dims, loop.has_rows, strict=True)
    ]
    out_dims: list[Dim] = []

    def mapped_body(body: Jaxpr, *chunk: Any) -> list[Any]:
        ys, mapped = vmap_flat(lambda *xs: run(body, *xs), axis, chunk, in_dims)
        wanted = zip(_for_whole_results(loop, mapped), loop.out_has_rows, strict=True)
        out_dims[:] = [int(rows) if flag else None for flag, rows in wanted]
        return [
            y if new is None else jnp.moveaxis(axis.to_front(y, old), 0, new)
            for y, old, new in zip(ys, dims_of(mapped), out_dims, strict=True)
        ]

    new_bodies, operands, new_loop = _derive(mapped_body, bodies, loop, operands, loop.has_rows)
    return chunk_loop_p.bind(*operands, bodies=new_bodies, loop=new_loop), out_dims


def prune_loop(used_out: list[bool], eqn: core.JaxprEqn) -> tuple[list[bool], Any]:
    bodies, loop = eqn.params["bodies"], eqn.params["loop"]
    if not any(used_out) and not has_side_effects(bodies[0].effects):
        return [False] * len(eqn.invars), None
    kept = _for_whole_results(loop, used_out)
    bodies, loop, needed = _prune(bodies, loop, kept)
    return needed, eqn.replace(
        invars=select(eqn.invars, needed),
        outvars=select(eqn.outvars, kept),
        params={"bodies": bodies, "loop": loop},
        effects=effects_of_loop(bodies, loop),
    )


def run_eagerly(*operands: Any, **params: Any) -> list[Any]:
    return run_compiled(lambda *xs: run_loop(*xs, **params), operands, "chunk_loop")


ad.primitive_jvps[chunk_loop_p] = loop_jvp
ad.primitive_transposes[chunk_loop_p] = loop_transpose
register_batching(chunk_loop_p, batch_loop)
pe.dce_rules[chunk_loop_p] = compat.dce_rule(prune_loop)
chunk_loop_p.def_impl(run_eagerly)
compat.register_lowering(chunk_loop_p, run_loop)
