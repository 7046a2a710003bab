"""`vmap_chunked` takes what `jax.vmap` takes, and refuses the rest before any work."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, assert_equal, normal
from jax import lax

import jaxcau
from jaxcau import vmap_chunked

XS = normal(0, 5, 3)

LIKE_VMAP = {
    "pytree and negative axes": (
        lambda d, k: {"y": d["a"] * d["b"], "z": (k, d["a"][:, None])},
        {"in_axes": ({"a": -1, "b": 0}, None), "out_axes": {"y": -1, "z": (None, 1)}},
        ({"a": XS.T, "b": XS}, 2.0),
    ),
    "a list of axes": (jnp.add, {"in_axes": [1, None]}, (XS.T, XS[0])),
    "axis_size alone": (
        lambda k: k * lax.axis_index("i"),
        {"in_axes": None, "axis_size": 5, "axis_name": "i"},
        (2.0,),
    ),
    "a constant result": (lambda x: (1.5, np.arange(2), None), {}, (XS,)),
    "the input itself": (lambda x: (x, x), {"out_axes": (0, 1)}, (XS,)),
    "no result": (lambda x: (), {}, (XS,)),
    "NumPy float64": (jnp.sin, {}, (np.linspace(0, 1, 5),)),
    "weak types": (lambda x, k: (x * 2, k * 2), {"in_axes": (0, None)}, (jnp.full(5, 2.0), 3)),
    "integers and bools": (lambda n: (n // 2, n > 2), {}, (np.arange(5, dtype=np.int8),)),
    "complex": (lambda z: z * (z.conj() + 1j), {}, (np.arange(5) * (1 + 2j),)),
    "keys": (jax.random.split, {}, (jax.random.split(jax.random.key(0), 5),)),
    "no examples": (jnp.sin, {}, (XS[:0],)),
    "empty examples": (lambda x: (x, x.sum()), {}, (XS[:, :0],)),
    "a per-example while_loop": (
        lambda n: lax.while_loop(lambda k: k < 20, lambda k: 2 * k + 1, n),
        {},
        (np.arange(5),),
    ),
    "ppermute": (
        lambda x: lax.ppermute(x, "i", [(i, (i + 1) % 5) for i in range(5)]),
        {"axis_name": "i"},
        (XS,),
    ),
}


@pytest.mark.parametrize("name", LIKE_VMAP)
def test_values_and_types_are_those_of_vmap(name):
    f, options, args = LIKE_VMAP[name]
    actual = vmap_chunked(f, **options, chunk_size=2)(*args)
    expected = jax.vmap(f, **options)(*args)
    assert_equal(actual, expected)
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, expected)


def test_keywords_are_mapped():
    assert_close(vmap_chunked(lambda x, *, k: x * k, chunk_size=2)(XS, k=XS), XS**2)


def test_float64():
    with jax.enable_x64():
        xs = 1 + 1e-12 * np.arange(5)
        centered = vmap_chunked(lambda x: x - jaxcau.batch_mean(x), chunk_size=2)(xs)
        assert_close(centered, xs - xs.mean(), atol=1e-15)


def never(*args):
    raise AssertionError("The function was traced.")


@pytest.mark.parametrize(
    ("name", "value"),
    [("chunk_size", bad) for bad in (0, -1, 2.5, True, "2")]
    + [("memory_limit", bad) for bad in (0, -1, float("nan"), "1G")]
    + [("axis_size", -1), ("recompute", "all"), ("progress", 1), ("axis_0_is_sharded", 1)],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must be .* but is"):
        vmap_chunked(never, **{name: value})


@pytest.mark.parametrize(
    ("options", "args", "message"),
    [
        ({}, (np.ones(16), np.ones(17)), r"args\[0\] is 16, but .* args\[1\] is 17"),
        ({"axis_size": 4}, (XS,), r"axis_size is 4, but .* is 5"),
        ({"in_axes": 2}, (XS,), r"in_axes asks for axis 2 of args\[0\], which has shape \(5, 3\)"),
        ({}, (XS, 1.0), r"args\[1\], which is 1.0. Give None"),
        ({"in_axes": (0, 0)}, (XS,), "in_axes must be .* a prefix"),
        ({"in_axes": None}, (XS,), "needs axis_size"),
    ],
)
def test_bad_axes_raise_before_any_work(options, args, message):
    with pytest.raises(ValueError, match=message):
        vmap_chunked(never, **options, chunk_size=4)(*args)


@pytest.mark.parametrize(
    ("out_axes", "message"),
    [(None, r"None for result\['y'\], which differs"), (2, "out_axes asks for axis 2")],
)
def test_bad_out_axes(out_axes, message):
    with pytest.raises(ValueError, match=message):
        vmap_chunked(lambda x: {"y": x}, out_axes=out_axes, chunk_size=2)(XS)


def test_a_symbolic_batch_size_is_refused():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    with pytest.raises(TypeError, match="concrete batch size"):
        jax.export.export(jax.jit(vmap_chunked(jnp.sin, chunk_size=2)))(shape)


def test_pooling_in_a_per_example_cond_raises():
    def f(x):
        return lax.cond(x[0] > 0, jaxcau.batch_mean, jnp.sin, x)

    with pytest.raises(ValueError, match="predicate is per example"):
        vmap_chunked(f, chunk_size=2)(XS)


def test_state_that_is_not_pooled_raises():
    class Last(jaxcau.Layer):
        seen: jax.Array = jaxcau.state(default=0.0)

        def _call_and_update(self, x):
            return x, self.replace(seen=x)

    with pytest.raises(ValueError, match=r"Last\.seen went in shared"):
        vmap_chunked(Last().call_and_update, chunk_size=2)(XS[:, 0])


def test_pooling_in_a_backward_rule_alone():
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (g - jaxcau.batch_mean(g),))
    chunked = vmap_chunked(lambda x: jnp.sin(identity(x)), chunk_size=2, axis_name="i")
    assert_close(jax.grad(lambda xs: chunked(xs).sum())(XS), np.cos(XS) - np.cos(XS).mean(0))
    # The classic custom_vjp traces its rule when the vmap has ended, with or without chunks.
    identity.defvjp(lambda x: (x, None), lambda _, g: (g - lax.pmean(g, "i"),))
    gradient = jax.grad(lambda xs: chunked(xs).sum())
    if jax.config.jax_custom_vjp3:
        assert_close(gradient(XS), np.cos(XS) - np.cos(XS).mean(0))
    else:
        with pytest.raises(NameError, match="unbound axis name"):
            gradient(XS)


def test_a_module_that_is_changed_in_place_warns():
    norm = nnx.BatchNorm(3, axis_name="i", rngs=nnx.Rngs(0))
    for size in 2, 100:
        step = vmap_chunked(lambda m, x: m(x[None])[0], (None, 0), axis_name="i", chunk_size=size)
        with pytest.warns(jaxcau.DroppedUpdateWarning, match=r"args\[0\].mean.*BatchNorm"):
            step(norm, XS)
