"""Each error names its cause, leaves no file behind, and the next call works."""

import resource

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from function_cases import hidden, narrow, norm
from helpers import assert_close, normal
from sources import Watched, open_files_under

import jaxcau

W, X = normal(0, 4, 4) / 2, np.array(normal(1, 14, 4))


def f(x, y):
    return jnp.sum(narrow(norm(hidden(W, x))) * y)


@pytest.fixture
def run(tmp_path):
    function = jaxcau.streamed(f, chunk_size=4, spill_to=tmp_path, recompute=False)
    yield function
    assert not open_files_under(tmp_path)
    assert not list(tmp_path.iterdir())
    assert_close(function(X, X[:, 0]), jax.jit(f)(X, X[:, 0]))


def failing(error):
    def on_read(rows):
        if rows.start == 8:
            raise error

    return Watched(X[:, 0], on_read)


def changed(array):
    source = Watched(array)
    source.shape, source.dtype = (14,), np.dtype(np.float32)
    return source


@pytest.mark.parametrize(
    ("y", "error", "message"),
    [
        (iter(X[:, 0]), TypeError, r"args\[1\] is an iterator, which can be read only once"),
        (1.0, TypeError, r"args\[1\] is a float"),
        (scipy.sparse.csr_array(X), TypeError, r"args\[1\] is a sparse matrix.*toarray"),
        (np.array(["a"] * 14), TypeError, r"args\[1\] has dtype <U1"),
        (X[:13, 0], ValueError, r"axis 0 of args\[0\] is 14, but axis 0 of args\[1\] is 13"),
        (failing(TimeoutError("gone")), OSError, r"rows 8 to 12 of args\[1\]: Timeout.*gone"),
        (failing(KeyboardInterrupt("stop")), KeyboardInterrupt, "stop"),
        (changed(X[:13, 0]), ValueError, r"rows 12 to 14 of args\[1\] gave float32\[1\].*\[2\]"),
        (changed(X[:, 0] * 1j), ValueError, r"rows 0 to 4 of args\[1\] gave complex64"),
        (np.ma.array(X[:, 0], mask=np.arange(14) == 5), OSError, "rows 4 to 8 .* masked"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_bad_source(run, y, error, message):
    with pytest.raises(error, match=message):
        run(X, y)


def test_a_full_disk(run):
    run(X, X[:, 0])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (600, limits[1]))
    try:
        with pytest.raises(OSError, match=r"store rows 4 to 8 under spill_to.*Free some space"):
            run(X, X[:, 0])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "call",
    [
        lambda run: jax.jit(run)(X, X[:, 0]),
        lambda run: jax.jit(lambda: run(X, X[:, 0]))(),
        lambda run: jax.grad(run)(X, X[:, 0]),
        lambda run: jax.grad(lambda w: jaxcau.streamed(lambda x: (x * w).sum())(X))(1.0),
    ],
    ids=["jit", "jit with no traced argument", "grad", "grad of a closure"],
)
def test_a_call_under_a_transformation(run, call):
    with pytest.raises(TypeError, match=r"cannot be called under jit, grad.*jax\.grad\(f\)"):
        call(run)


def test_more_than_the_limit_is_needed():
    x = Watched(np.array(normal(2, 4096, 4)))
    with pytest.raises(ValueError, match=r"float32\[4096, 32\].* for sort at .*errors\.py:\d+"):
        jaxcau.streamed(lambda x: jnp.sort(hidden(W, x), 0), memory_limit="64KiB")(x)
    with pytest.raises(ValueError, match=r"With chunk_size=1024, streamed needs \d+ bytes"):
        jaxcau.streamed(lambda x: hidden(W, x), chunk_size=1024, memory_limit="64KiB")(x)
    assert not x.reads


def test_a_folder_that_does_not_exist(tmp_path):
    with pytest.raises(ValueError, match="spill_to must be None or a folder that exists"):
        jaxcau.streamed(f, spill_to=tmp_path / "absent")


def test_a_refusal_names_what_no_axis_can_cut_and_not_the_largest_array():
    def g(x):
        times = jnp.arange(3000.0)
        return jnp.sort(x.ravel())[::2].sum() * jnp.sin(times[:, None] * times).sum()

    with pytest.raises(jaxcau.NoPlanFitsError, match=r"float32\[160000\] .* for sort"):
        jaxcau.streamed(g, 0, memory_limit="100KiB")(np.ones((20_000, 8), np.float32))
