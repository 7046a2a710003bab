"""The search fails a product that is wrong on purpose, and passes jaxcau on the same program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcau

from .checking import check, compare
from .product import Product
from .reference import Reference
from .test_shrunk_programs import batch, node


class ChunksApart(Product):
    """Differentiates each chunk by itself. That is right until a rule is not linear."""

    def _by_chunks(self, node, function, inputs, in_axes, out_axes, name):
        chunks = np.array_split(np.arange(node.size), 2)
        on_chunk = jax.vmap(function, (in_axes,), out_axes, name)
        parts = [on_chunk(inputs._replace(x=inputs.x[rows])) for rows in chunks]
        return jax.tree.map(lambda *pieces: jnp.concatenate(pieces), *parts)


@pytest.mark.parametrize(
    ("rule", "verdict"),
    [
        ("jvp", ("agrees", "")),
        ("clip", ("fails", "wrong derivative")),
        ("tanh", ("fails", "wrong derivative")),
    ],
)
def test_a_rule_that_sees_one_chunk_fails_unless_it_is_linear(rule, verdict):
    leaf = node("rule", rule=rule, on_weight=True)
    program = {"derivative": "grad"}, batch(leaf, via="chunks", size=4, chunk=2)
    assert check(program).outcome == "agrees"
    assert check(program, ChunksApart)[:2] == verdict


class Silent(Product):
    """Gives a plausible number where jaxcau raises."""

    run_example_cond = Reference.run_example_cond

    def run_layer(self, node, inputs):
        return inputs.unchanged(inputs.x)

    def _by_vmap(self, node, function, inputs, in_axes, out_axes, name):
        name = jaxcau.INDEPENDENT if node.options.members else name
        return super()._by_vmap(node, function, inputs, in_axes, out_axes, name)


MISTAKES = {
    "no batch": batch(node("batch_norm"), members=True),
    "per-example cond": batch(node("example_cond", node("pool"))),
    "unpooled state": batch(node("layer", node("unpooled_state"))),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_number_in_place_of_a_promised_error_fails(name):
    program = {}, MISTAKES[name]
    assert check(program)[:2] == ("documented error", name)
    assert check(program, Silent)[:2] == ("fails", f"missing error: {name}")


@pytest.mark.parametrize(
    ("offsets", "verdict"),
    [
        ({}, ("trivial", "")),
        ({"grad 3": 5e-8}, ("trivial", "")),
        ({"grad 3": 1e-6}, ("ill-conditioned", "")),
        ({"grad 3": 1e-4}, ("fails", "wrong derivative")),
        ({"grad 3": np.nan}, ("fails", "wrong derivative")),
        ({"jvp 4": 0.1}, ("fails", "wrong derivative")),
        ({"y": 0.1}, ("fails", "wrong value")),
        ({"y": 1e-3, "state": 0.1}, ("fails", "wrong value")),
    ],
    ids=str,
)
def test_no_result_is_excused_by_another_that_is_zero_or_rounds_badly(offsets, verdict):
    expected = {"y": np.ones(2), "state": np.ones(2), "grad 3": np.zeros(2), "jvp 4": np.ones(2)}
    actual = {name: value + offsets.get(name, 0) for name, value in expected.items()}
    assert compare(actual, expected, 1e-4, agrees_with_more_digits=lambda: True)[:2] == verdict
