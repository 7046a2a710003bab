"""Static numbers that `==` takes for equal, such as 2 and 2.0 or 0.0 and -0.0, are kept apart."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcau
from jaxcau import ObjectStack, nn
from layers.small_layers import Apply


@dataclasses.dataclass(frozen=True)
class Config:
    value: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Body:
    mass: float
    power: object = dataclasses.field(metadata={"static": True})


class Tagged(jaxcau.Layer):
    tag: object = jaxcau.static()

    def _call_and_update(self):
        return repr(self.tag), self


PAIRS = [
    (2, 2.0),
    (0.0, -0.0),
    (1, True),
    (0j, -0j),
    (np.float32(0), -np.float32(0)),
    ((1, (2,)), (1, (2.0,))),
    (Config(2), Config(2.0)),
    (frozenset({2}), frozenset({2.0})),
]


@pytest.mark.parametrize("pair", PAIRS, ids=repr)
def test_each_layer_argument_and_object_keeps_its_own(pair):
    expected, bodies = list(map(repr, pair)), [Body(1.0, value) for value in pair]
    assert [Tagged(value)() for value in pair] == expected
    assert jax.tree.structure(Tagged(pair[0])) != jax.tree.structure(Tagged(pair[1]))
    assert list(map(Apply(lambda body: repr(body.power)), bodies)) == expected
    stack = ObjectStack(*bodies, *bodies)
    assert [repr(kind.power) for kind in stack.kinds] == expected


def test_objects_compute_with_their_own():
    stack = ObjectStack(Body(1.0, 0.0), Body(1.0, -0.0))
    assert stack.vmap(lambda body: jnp.copysign(body.mass, body.power))().tolist() == [1, -1]
    with pytest.raises(ValueError, match="consistent Pytree structure"):
        stack.vmap(lambda body: body)()


def test_a_field_with_static_parts_can_be_replaced_by_one_without():
    dropout = nn.Dropout(0.5)
    assert nn.Sequential(jnp.abs).replace(layers=(dropout,))[0] is dropout
