"""The ways to run a program's function `f` in chunks."""

import collections
import contextlib
import warnings
from unittest import mock

import jax
import numpy as np
from jax.sharding import AxisType

import jaxcau

from .programs import transformed

MESHES = {
    "auto mesh": AxisType.Auto,
    "explicit mesh": AxisType.Explicit,
    "jit on an auto mesh": AxisType.Auto,
    "jit on an explicit mesh": AxisType.Explicit,
    "spread weights": AxisType.Auto,
}
SHARES = 2, 3, 6, 12, 30
"""A limit is the function's own memory over one of these."""
SEEN = collections.Counter()
"""How many of the plans under a limit have had each feature."""


@contextlib.contextmanager
def placed(program, w, rows):
    """The arguments, spread over two devices or four if the program has a mesh."""
    if program.tool not in MESHES:
        yield w, rows
        return
    count = 4 if program.rows % 4 == 0 and program.chunk_size % 2 else 2
    with jax.set_mesh(jax.make_mesh((count,), ("data",), (MESHES[program.tool],))):
        specs = tuple(jax.P(*[None] * axis, "data") for axis in program.in_axes[1])
        yield w, jax.device_put(rows, specs)


def _cut(tool, program, f, **options):
    options = {"chunk_size": program.chunk_size, "recompute": program.recompute} | options
    return transformed(tool(f, program.in_axes, **options), program.outside)


def chunked(program, f):
    is_unseen = MESHES.get(program.tool) == AxisType.Auto
    return _cut(jaxcau.chunked, program, f, axis_0_is_sharded=is_unseen or None)


def _traced(program, f, args, run):
    return run(chunked(program, f), *args)


def _apply_chunked(program, f, args, run):
    cut = jaxcau.apply_chunked(f, program.in_axes, chunk_size=program.chunk_size)
    return run(transformed(cut, program.outside), *args)


class _OneBuffer:
    """A source that fills the same array at each read, as h5py's `read_direct` can."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.buffers = array, array.shape, array.dtype, {}

    def __getitem__(self, key):
        rows = self.array[key]
        buffer = self.buffers.setdefault(rows.shape, np.empty_like(rows))
        buffer[...] = rows
        return buffer


def _streamed(program, f, args, run, **options):
    w, rows = args
    results = _cut(jaxcau.streamed, program, f, **options)(w, tuple(map(_OneBuffer, rows)))
    arrays = [id(x) for x in jax.tree.leaves(results) if isinstance(x, np.ndarray)]
    assert len(set(arrays)) == len(arrays), "Two results are one array."
    return results


# Under a limit that the compiler checks


def _temporary(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def _within(limit, attempt):
    """If the limit is refused, the error names one that is enough."""
    try:
        return attempt(limit)
    except jaxcau.NoPlanFitsError as error:
        if not (needed := error.needed):
            raise
        assert f"needs {needed} bytes" in str(error)
    return attempt(needed)


def _a_part_of_the_whole(program, f, args):
    return 1 + _temporary(jax.jit(f).lower(*args).compile()) // SHARES[program.chunk_size - 1]


def _limited(program, f, args, limit, in_axes):
    cut = jaxcau.chunked(f, in_axes, memory_limit=limit, recompute=program.recompute)
    compiled = jax.jit(cut).lower(*args).compile()
    assert (used := _temporary(compiled)) <= limit, f"It takes {used} bytes of {limit}."
    return compiled(*args)


def _limit(program, f, args, run):
    in_axes = "auto" if program.tool == "auto with a limit" else program.in_axes
    limit = _a_part_of_the_whole(program, f, args)
    return _within(limit, lambda own: _limited(program, f, args, own, in_axes))


def _as_little_as_a_named_axis(program, f, args, run):
    """What fits by a named axis and a chunk size is not refused. A limit leaves 2% free."""
    from jaxcau.interpreters.fit.trials import count_bytes

    count = count_bytes(jax.jit(chunked(program, f)).lower(*args))
    return _limited(program, f, args, int(1.02 * count.binding) + 1, "auto")


def _streamed_with_a_limit(program, f, args, run):
    attempt = lambda limit: _streamed(program, f, args, run, chunk_size=None, memory_limit=limit)
    return _within(_a_part_of_the_whole(program, f, args), attempt)


def _jit(program, f, args, run):
    """With its rows donated, in a part of the room that it takes whole."""
    options = {"donate_argnums": 1, "keep_unused": True}

    def total(compiled):
        own = compiled.memory_analysis()
        passed = own.argument_size_in_bytes + own.output_size_in_bytes - own.alias_size_in_bytes
        return passed + own.temp_size_in_bytes

    def attempt(memory):
        step = jaxcau.jit(f, memory=memory, **options)
        assert (used := total(step.lower(*args).compile())) <= memory, f"{used} of {memory} bytes."
        return step(args[0], jax.tree.map(jax.numpy.copy, args[1]))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        args = args[0], jax.device_put(args[1])
        whole = jax.jit(f, **options).lower(*args).compile()
        share = SHARES[program.chunk_size - 1]
        constants = sum(x.nbytes for x in jax.make_jaxpr(f)(*args).consts)
        return _within(
            total(whole) - _temporary(whole) * (share - 1) // share + constants + 256, attempt
        )


# Plans that only a large program would get. These reach into jaxcau.


def _any_plan(program, f, args, run):
    """One of the choices of what to store, among which a limit picks."""
    from jaxcau.interpreters.plan.planner import Planner

    def one_of_the_plans(planner):
        plans = list(planner.by_falling_memory())
        return plans[program.steps[-1][-1] % len(plans)] if program.steps else plans[0]

    with mock.patch.object(Planner, "default", one_of_the_plans):
        return _traced(program._replace(recompute=None), f, args, run)


def _any_room(program, f, args, run):
    """The model's plan for `"auto"` in a tight room, with no trial to check its memory."""
    from jaxcau.interpreters.fit import limit, lowering

    def in_a_tight_room(fitter, _):
        for share in (*(4, 8, 16, 32, 64)[program.chunk_size - 1 :: -2], 1.5):
            if plan := fitter.search(room := fitter.whole_bytes / share):
                SEEN.update(_features_of(plan))
                return limit.Choice(room), plan
        return limit.Choice(), None

    cut = jaxcau.chunked(f, "auto", memory_limit=2**40, recompute=program.recompute)
    with (
        mock.patch.object(limit, "choose_plan", in_a_tight_room),
        mock.patch.object(lowering.Call, "measure", lambda *_: None),
    ):
        return run(transformed(cut, program.outside), *args)


def _features_of(plan):
    plans = list(plan.all_plans())
    passes = [pass_ for own in plans for pass_ in own.schedule.passes]
    features = {
        "plans": True,
        "several axes": len({pass_.rows for pass_ in passes}) > 1,
        "cut again": any(own.recuts for own in plans),
        "a plan in a loop": any(own.bodies for own in plans),
        "overlaps": not all(pass_.is_plain for pass_ in passes),
    }
    notes = {" ".join(note.split()[: 1 + ("body" in note)]) for own in plans for note in own.notes}
    return [*filter(features.get, features), *(f"rewrite: {note}" for note in notes)]


def _spread_weights(program, f, args, run):
    """The devices work together, as they do when large weights are spread over them."""
    from jaxcau.interpreters.cuts.options.spreading import Spread

    def as_if_spread(self, graph, found):
        return [cut.rows.shards for cuts in found.cuts.values() for cut in cuts]

    with mock.patch.object(Spread, "of_weights", as_if_spread):
        return _traced(program, f, args, run)


TOOLS = {
    "chunked": _traced,
    "any plan": _any_plan,
    "any room": _any_room,
    "auto mesh": _traced,
    "explicit mesh": _traced,
    "spread weights": _spread_weights,
    "apply_chunked": _apply_chunked,
    "eager": lambda program, f, args, run: chunked(program, f)(*args),
    "streamed": _streamed,
    "limit": _limit,
    "auto with a limit": _limit,
    "the limit of a named axis": _as_little_as_a_named_axis,
    "streamed with a limit": _streamed_with_a_limit,
    "jit": _jit,
    "jit on an auto mesh": _jit,
    "jit on an explicit mesh": _jit,
}
"""Each takes the program, its function, the arguments, and a `run` that may run what is traced."""
