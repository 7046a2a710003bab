"""Wrappers that were stored while Flax's Python numbers were static open as new ones."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from number_models import build
from stored_models import orbax

FOLDER = Path(__file__).parent / "python_numbers"


def assert_are_as_new(models):
    new = build(5.0)
    assert jax.tree.structure(models) == jax.tree.structure(new)
    for found, expected in zip(jax.tree.leaves(models), jax.tree.leaves(new), strict=True):
        assert isinstance(found, jax.Array)
        # As text, since the dtype of a key that another JAX version pickled equals no new one.
        assert str(jax.typeof(found)) == str(jax.typeof(expected))
        if jax.dtypes.issubdtype(found.dtype, jax.dtypes.prng_key):
            found, expected = jax.random.key_data(found), jax.random.key_data(expected)
        np.testing.assert_array_equal(found, expected)
    for model in models.values():
        np.testing.assert_array_equal(model.call(np.ones(2, np.float32)), [13, 13])


def test_an_old_pickle_is_upgraded():
    assert_are_as_new(pickle.loads((FOLDER / "models.pickle").read_bytes()))


def test_an_old_checkpoint_restores_by_the_step_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "interop.md").read_text(encoding="utf-8")
    step = manual.split("import orbax.checkpoint as ocp\n")[1].split("```")[0]
    names = {"ocp": orbax.checkpoint, "directory": FOLDER / "checkpoint", "model": build(0.0)}
    names |= {"jax": jax, "jnp": jnp}
    exec(step, names)
    assert_are_as_new(names["model"])


def test_a_new_pickle_of_a_tree_of_axes_keeps_its_integers():
    axes = jax.tree.map(lambda _: 0, build(0.0))
    assert {type(axis) for axis in jax.tree.leaves(pickle.loads(pickle.dumps(axes)))} == {int}
