"""The smallest program for each kind of fault that the search has found."""

import pytest

from .checking import check


def node(kind, *children, **options):
    return kind, options, *children


def batch(*children, **options):
    return node("map", *children, **options)


MEMBERS_IN_CHUNKS = {"members": True, "via": "chunks", "chunk": 1}
PROGRAMS = {
    "ties share a float64 gradient to the last digit": (
        {"derivative": "grad", "x64": True},
        batch(node("pool", fn="max", value="ties"), size=7),
    ),
    "each kind has its own residual tags": (
        {},
        batch(node("grad", node("scan", node("layer", node("pool")))), via="objects"),
    ),
    "an outer batch axis joins a whole-batch function over kinds": (
        {},
        batch(batch(node("whole", operand=True), via="objects"), name="BATCH", size=2),
    ),
    "an outer chunked axis joins a batched hook over kinds": (
        {"derivative": "grad"},
        batch(batch(node("hook"), via="objects"), name="BATCH", via="chunks", size=2, chunk=1),
    ),
    "kinds agree on a whole-batch function in a custom derivative": (
        {"derivative": "grad"},
        batch(node("custom_jvp", node("whole")), via="objects"),
    ),
    "kinds agree on a custom_vjp whose rule cannot be traced": (
        {},
        batch(node("custom_vjp", node("collective")), name="own", via="objects"),
    ),
    "kinds open a checkpoint that both pools and has a custom_vjp": (
        {"derivative": "grad"},
        batch(node("checkpoint", node("pool", rule="tanh")), via="objects"),
    ),
    "kinds agree on whose pooling a second derivative is": (
        {},
        batch(node("jvp", node("grad", node("pool"))), via="objects"),
    ),
    "kinds share the state that comes out of an inner chunked map": (
        {"derivative": "grad"},
        batch(
            node("layer", batch(node("pool", mask="rows"), members=True, via="chunks", chunk=2)),
            via="objects",
        ),
    ),
    "a tag can take on an explicit sharding": (
        {},
        batch(
            node("grad", node("layer", batch(node("hook", carry=True), members=True))),
            shards="explicit",
            size=2,
        ),
    ),
    "each example's share of a segment sum can take on an explicit sharding": (
        {},
        batch(node("grad", node("pool", fn="segment_sum")), shards="explicit", size=4),
    ),
    "the index can take on an explicit sharding": (
        {},
        batch(node("layer", node("pool", fn="index")), shards="explicit", mesh=(2, 2), size=4),
    ),
    "kinds share the state of a layer that does not pool, in an inner chunked map": (
        {},
        batch(
            batch(node("layer", node("batch_norm", eval=True)), **MEMBERS_IN_CHUNKS), via="objects"
        ),
    ),
    "a second derivative reshards to no mesh, and sums tables that have a sharding": (
        {"derivative": "grad"},
        batch(node("grad", node("hook")), shards="explicit", via="chunks", size=6, chunk=1),
    ),
    "a call in a differentiated chunked map finds its batch outside": (
        {},
        batch(node("grad", batch(node("layer", node("pool")), **MEMBERS_IN_CHUNKS))),
    ),
    "XLA would round the input of a maximum in two ways": (
        {"derivative": "grad", "seed": 1},
        batch(
            batch(
                node("layer", node("chain", node("noise"), node("pool", fn="max", mask="rows"))),
                shared_x=True,
                keys=True,
            ),
            shards="explicit",
            size=2,
        ),
    ),
    "a loop carries state that comes to differ along an Explicit axis": (
        {},
        batch(batch(node("layer", node("scan", node("pool")))), shards="explicit", size=4),
    ),
    "a second derivative of a cond along an Explicit axis": (
        {"derivative": "grad"},
        batch(
            node("grad", node("cond", node("affine"), node("affine"), take=1)),
            shards="explicit",
            via="chunks",
            size=8,
            chunk=1,
        ),
    ),
    "a residual is on a mesh with other axis types": (
        {"derivative": "grad"},
        batch(
            node(
                "custom_vjp",
                node("layer", batch(node("pool", fn="segment_sum", mask="entries"), axis=-1)),
            ),
            shards="explicit",
            size=4,
        ),
    ),
    "kinds agree on a whole-batch function in a shard_map": (
        {"derivative": "grad"},
        batch(node("layer", node("shard_map", node("whole", fn="shared"))), via="objects"),
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_program_gives_the_right_answer(name):
    verdict = check(PROGRAMS[name])
    assert verdict.outcome == "agrees", f"{verdict.kind}\n{verdict.details}"


@pytest.mark.parametrize("way", [{}, {"via": "chunks", "chunk": 2}, {"via": "objects"}], ids=str)
def test_pooling_that_has_met_an_inner_batch_still_sees_a_per_example_cond(way):
    branch = node("example_cond", batch(node("pool", fn="sum"), **way))
    verdict = check(({"derivative": "grad"}, batch(branch, name="BATCH")))
    assert verdict[:2] == ("documented error", "per-example cond")


def test_a_call_in_a_differentiated_chunked_map_that_finds_no_batch_raises():
    members = batch(node("layer", node("pool")), **MEMBERS_IN_CHUNKS)
    assert check(({"derivative": "grad"}, members))[:2] == ("documented error", "no batch")


def per_example(branch):
    return node("example_cond", branch)


POOL = node("pool", fn="sum")
UNDER_A_BATCH = {
    "in a scan": per_example(batch(node("scan", POOL))),
    "in a while_loop": per_example(batch(node("while", POOL))),
    "in a shared cond": per_example(batch(node("cond", POOL, node("affine")))),
    "in a checkpoint's gradient": per_example(node("grad", node("checkpoint", batch(POOL)))),
    "under grad": node("grad", per_example(batch(POOL))),
    "under grad, in chunks": node("grad", per_example(batch(POOL, via="chunks", chunk=2))),
    "under grad, over kinds": node("grad", per_example(batch(POOL, via="objects"))),
    "under a second inner batch": per_example(batch(batch(POOL), name="BATCH")),
    "under a second one, of kinds": per_example(batch(batch(POOL), name="BATCH", via="objects")),
}


@pytest.mark.parametrize("name", UNDER_A_BATCH)
def test_the_guard_that_a_call_leaves_for_a_per_example_cond_reaches_the_outer_batch(name):
    verdict = check(({}, batch(UNDER_A_BATCH[name], name="BATCH")))
    assert verdict[:2] == ("documented error", "per-example cond")


def test_the_gradient_of_a_maximum_in_chunks_inside_shard_map():
    maximum = node("pool", fn="max", value="parameter", mask="entries")
    chunks = batch(maximum, via="chunks", axis=-1, chunk=2, recompute=True)
    assert check(({"derivative": "grad"}, node("shard_map", chunks))).outcome == "agrees"
