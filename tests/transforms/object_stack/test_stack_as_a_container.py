"""An ObjectStack is a sequence of its objects, and a pytree with one leaf for each kind's array."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, assert_equal, normal

import jaxcau
from jaxcau import ObjectStack

OBJECTS = [{"a": normal(0, 2)}, (normal(1, 3), 1.5), {"a": normal(2, 2)}, {"a": normal(3, 3)}]


def energy(tree):
    return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(tree))


def test_length_indexing_and_iteration():
    stack = ObjectStack(*OBJECTS)
    assert len(stack) == 4
    assert_equal((list(stack), stack.objects), (OBJECTS, tuple(OBJECTS)))
    assert_equal([stack[i] for i in (2, -1, np.int64(1))], [OBJECTS[i] for i in (2, -1, 1)])
    assert_equal(list(stack[::-2]), OBJECTS[::-2])
    with pytest.raises(IndexError, match="4 is out of range"):
        stack[4]


def test_stack_is_there_only_if_all_are_alike():
    assert ObjectStack(*OBJECTS).stack is None
    assert_equal(ObjectStack({"a": 1.0}, {"a": 2.0}).stack, {"a": np.r_[1, 2]})


def test_leaves_follow_the_kinds():
    assert len(jax.tree.leaves(ObjectStack(*OBJECTS * 50))) == 4


def test_numbers_are_data_and_keep_their_weak_type():
    stack = ObjectStack(*[(0.5 * i, i) for i in range(5)])
    assert len(stack.kinds) == 1
    result = stack.vmap(lambda pair: pair[0] * jnp.bfloat16(2))()
    assert (result.tolist(), result.dtype) == ([0, 1, 2, 3, 4], jnp.bfloat16)


def test_nothing_is_promoted():
    objects = [jnp.int32(2**24 + 1), jnp.float32(0.5), jnp.ones(2), jnp.ones(3)]
    stack = ObjectStack(*objects)
    doubled = stack.map(lambda x: 2 * x)()
    assert list(map(jax.typeof, doubled)) == list(map(jax.typeof, objects))
    assert (int(stack[0]), int(doubled[0])) == (2**24 + 1, 2**25 + 2)
    with pytest.raises(ValueError, match=r"int32\[\] for some .* cannot hold exactly"):
        stack.vmap(jnp.sum)()


def test_each_object_keeps_its_own_string_and_function():
    stack = ObjectStack(("a", jnp.sin, 1.0), ("bb", jnp.sin, 2.0), ("a", jnp.cos, 3.0))
    result = jax.jit(lambda stack: stack.vmap(lambda o: len(o[0]) * o[1](o[2]))())(stack)
    assert_close(result, np.r_[np.sin(1), 2 * np.sin(2), np.cos(3)])
    assert [o[:2] for o in stack] == [("a", jnp.sin), ("bb", jnp.sin), ("a", jnp.cos)]


def test_gradients_and_optax_updates_show_in_the_objects():
    stack, weights = ObjectStack(*OBJECTS), np.arange(1.0, 5)
    grads = jax.jit(jax.grad(lambda stack: stack.vmap(energy)() @ weights))(stack)
    expected = jax.grad(lambda objects: jnp.stack(list(map(energy, objects))) @ weights)(OBJECTS)
    assert_close(list(grads.objects), expected)

    optimizer = optax.adam(0.1)
    updates, _ = optimizer.update(grads, optimizer.init(stack))
    stepped = jax.tree.map(lambda x: x - 0.1 * np.sign(x), OBJECTS)
    assert_close(list(optax.apply_updates(stack, updates)), stepped)


def test_a_stack_can_be_built_from_traced_objects():
    grads = jax.grad(lambda objects: ObjectStack(*objects).vmap(energy)().sum())(OBJECTS)
    assert_close(grads, jax.tree.map(lambda x: 2 * x, OBJECTS))


def test_the_program_follows_the_kinds():
    def size(copies):
        stack = ObjectStack(*OBJECTS * copies)
        return len(jax.make_jaxpr(lambda stack: stack.vmap(energy)())(stack).eqns)

    assert size(1000) == size(10)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies(clone):
    stack = ObjectStack((jax.nn.relu, jnp.r_[-1.0, 2.0]), (jnp.negative, jnp.ones(3)))
    cloned = clone(stack)
    assert_equal(cloned, stack)
    assert cloned.vmap(lambda o: o[0](o[1]).sum())().tolist() == [2, -3]


def test_an_empty_stack():
    stack = ObjectStack[dict]()
    assert (len(stack), stack.objects, stack.stack) == (0, (), None)
    with pytest.raises(ValueError, match="empty ObjectStack"):
        stack.vmap(energy)()


def test_leaves_that_lost_their_leading_axis_are_noticed():
    with pytest.raises(ValueError, match="Keep the leading axis"):
        jax.tree.map(jnp.sum, ObjectStack(*OBJECTS)).vmap(energy)()


def test_the_layers_in_a_stack_change_mode():
    stack = ObjectStack(jaxcau.nn.BatchNorm(1), jaxcau.nn.BatchNorm(2))
    in_eval = jaxcau.set_training(stack, False)
    assert [layer.training for layer in in_eval] == [False, False]
    doubled = in_eval.vmap(lambda norm: norm(jnp.full(norm.mean.shape, 2.0)).sum())()
    np.testing.assert_allclose(doubled, [2, 4], rtol=1e-4)
    params, rest = jaxcau.split(ObjectStack(*in_eval))
    assert jax.tree.structure(params) == jax.tree.structure(jaxcau.split(stack)[0])
    assert not jaxcau.merge(params, rest)[1].training


def test_a_map_that_changes_the_number_of_leaves_raises():
    with pytest.raises(ValueError, match="one leaf for each"):
        list(jax.tree.map(lambda x: (x, x), ObjectStack(1.0, 2.0)))


def test_an_update_keeps_the_kinds_that_a_change_of_mode_made_alike():
    norm = jaxcau.nn.BatchNorm(1)
    stack = jaxcau.set_training(ObjectStack(norm, norm.eval()), True)
    updated = stack.map(lambda own: jax.vmap(own.update, out_axes=None)(jnp.ones((2, 1))))()
    assert jax.tree.structure(updated) == jax.tree.structure(stack)
    np.testing.assert_allclose([own.mean[0] for own in updated], [0.1, 0.1], rtol=1e-5)


def test_an_axis_from_vmap_is_not_taken_for_that_of_the_objects():
    build, radii = lambda r: ObjectStack({"r": r}, {"r": 10 * r}), np.float32([1, 2])
    stacks = jax.vmap(build)(radii)
    first = jax.jit(lambda stack: stack[0]["r"])
    first(ObjectStack({"r": radii}, {"r": radii}))  # It has the same arrays, and is sound.
    for use in first, list, lambda stack: stack.vmap(energy)(), lambda stack: stack.stack:
        with pytest.raises(ValueError, match=r"on axis 0 or on axis 1.*under vmap"):
            use(stacks)
    assert jax.vmap(first)(stacks).tolist() == [1, 2]
    wider = jax.tree.map(lambda x: np.tile(x[:, None], 3), build(1.0))
    assert wider[1]["r"].tolist() == [10, 10, 10]


@pytest.mark.parametrize(
    ("index", "new"),
    [(2, {"a": normal(4, 2)}), (0, {"a": normal(4, 3)}), (1, {"a": normal(4, 2)}), (-2, ("b", 7))],
    ids=["own kind", "another kind", "last of its kind", "new kind"],
)
def test_replace_equals_stacking_the_changed_list(index, new):
    objects = list(OBJECTS)
    objects[index] = new
    assert_equal(
        jax.jit(lambda s: s.replace(index, new))(ObjectStack(*OBJECTS)), ObjectStack(*objects)
    )


def test_replace_in_a_scan_keeps_the_types_and_has_a_gradient():
    stack = ObjectStack(1.0, np.ones(2, np.float32), 2.0)

    def total(gain):
        step = lambda stack, _: (stack.replace(2, gain * stack[2]), None)
        return jax.lax.scan(step, stack, length=2)[0].vmap(jnp.sum)().sum()

    assert jax.jit(jax.value_and_grad(total))(3.0) == (1 + 2 + 18, 12)
    assert jax.eval_shape(lambda: stack.replace(0, 5.0)[2] * jnp.bfloat16(1)).dtype == jnp.bfloat16


def test_replace_keeps_the_kinds_that_a_change_of_mode_made_alike():
    norm = jaxcau.nn.BatchNorm(1)
    stack = jaxcau.set_training(ObjectStack(norm, norm.eval()), True)
    replaced = jax.eval_shape(lambda: stack.replace(1, norm))
    assert jax.tree.structure(replaced) == jax.tree.structure(stack)


def test_replace_refuses_what_it_cannot_do():
    stack = ObjectStack(1.0, 2)
    with pytest.raises(IndexError, match="2 is out of range"):
        stack.replace(2, 1.0)
    with pytest.raises(TypeError, match=r"is traced.*static argument"):
        jax.eval_shape(lambda index: stack.replace(index, 1.0), 0)
    with pytest.raises(ValueError, match="in the whole stack, and then split"):
        jaxcau.split(stack)[0].replace(0, 1.0)
