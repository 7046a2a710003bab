"""Comparisons and inputs that all the tests share."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np


def normal(seed, *shape, dtype=np.float32):
    """Repeatable standard normal values. Drawn by NumPy, so that nothing is compiled."""
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape).astype(dtype))


def assert_close(actual, expected, *, rtol=1e-4, atol=1e-5, allow_zero=False):
    """Two pytrees have the same structure and shapes, and values equal up to rounding.

    NaN never passes. Nor does a reference that is zero throughout, unless `allow_zero`: most
    faults would match it.
    """
    pairs = _paired_leaves(actual, expected)
    is_trivial = not any(np.any(np.abs(reference) > atol) for _, _, reference in pairs)
    assert allow_zero or not is_trivial, "The reference is zero throughout."
    for path, value, reference in pairs:
        np.testing.assert_allclose(value, reference, rtol, atol, equal_nan=False, err_msg=path)


def assert_equal(actual, expected):
    """Two pytrees have the same structure, shapes and values. Keys compare by their data."""
    for path, value, reference in _paired_leaves(actual, expected):
        np.testing.assert_array_equal(value, reference, err_msg=path)


def shaped(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def temporary_bytes(function, *args):
    """As XLA counts them. The arguments may be shapes."""
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


def optimised(function, *args):
    """`jit(function)(*args)` as a user gets it: with the optimisations that the tests turn off."""
    options = {"xla_backend_optimization_level": 3, "xla_llvm_disable_expensive_passes": False}
    if jax.__version__ == "0.10.2":
        options["xla_cpu_use_fusion_emitters"] = True
    return jax.jit(function).lower(*args).compile(options)(*args)


@contextlib.contextmanager
def compilations():
    events = []

    def listener(name, *_, **__):
        events.extend([name] * name.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield events
    jax.monitoring.unregister_event_duration_listener(listener)


def _paired_leaves(actual, expected):
    with_paths, structure = jax.tree.flatten_with_path(actual)
    references, expected_structure = jax.tree.flatten(expected)
    assert structure == expected_structure, f"{structure} is not {expected_structure}"
    pairs = [
        (jax.tree_util.keystr(path), _to_numpy(value), _to_numpy(reference))
        for (path, value), reference in zip(with_paths, references, strict=True)
    ]
    for path, value, reference in pairs:
        assert value.shape == reference.shape, f"{path}: {value.shape} is not {reference.shape}"
    return pairs


def _to_numpy(leaf):
    if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    array = np.asarray(leaf)
    if array.dtype == jax.dtypes.float0:
        return np.zeros(array.shape)
    is_narrow_float = jnp.issubdtype(array.dtype, jnp.floating) and array.itemsize < 4
    return array.astype(np.float32) if is_narrow_float else array
