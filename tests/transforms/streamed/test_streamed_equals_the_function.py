"""`streamed(f)` gives what `f` gives, from any kind of source, and reads no more than it must."""

import gc
import threading

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore
import zarr
from function_cases import FLAT, KEY, hidden, narrow, norm, with_gradient
from helpers import assert_close, assert_equal, compilations, normal
from jax import lax
from sources import Watched, open_files_under

import jaxcau
from jaxcau import nn
from jaxcau.interpreters.plan import speed

W, X = normal(0, 4, 4) / 2, np.array(normal(1, 14, 4))
STEP = with_gradient(FLAT["norm and dropout"])


def streamed(f, chunk_size=4, **options):
    return jaxcau.streamed(f, (None, 0), chunk_size=chunk_size, **options)


@pytest.fixture(scope="module")
def expected():
    return jax.jit(STEP)(W, X)


def memory_map(folder, x):
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy", mmap_mode="r")


def with_subarrays(folder, x):
    data = h5py.File(folder / "x.h5", "w").create_dataset("x", (14,), np.dtype(("f4", (4,))))
    data[...] = x
    return data


SOURCES = {
    "memory map": memory_map,
    "big-endian float64": lambda folder, x: memory_map(folder, x.astype(">f8")),
    "h5py": lambda folder, x: h5py.File(folder / "x.h5", "w").create_dataset(
        "x", data=x, chunks=(3, 4), compression="gzip"
    ),
    "Zarr": lambda folder, x: zarr.create_array(folder / "x.zarr", data=x, chunks=(5, 2)),
    "JAX": lambda _, x: jnp.asarray(x),
    "a view of a TensorStore": lambda _, x: tensorstore.array(np.concatenate([-x, x]))[14:],
    "h5py with a subarray dtype": with_subarrays,
}


@pytest.mark.parametrize("name", SOURCES)
def test_each_kind_of_source(name, tmp_path, expected):
    results = (gradient, rows_gradient), ys = streamed(STEP)(W, SOURCES[name](tmp_path, X))
    assert_close(results, expected, atol=1e-4)
    assert isinstance(gradient, jax.Array)
    assert type(ys) is type(rows_gradient) is np.ndarray


@pytest.mark.parametrize(
    "options",
    [{"chunk_size": 1}, {"chunk_size": 100}, {"chunk_size": None}, {"recompute": True}],
    ids=str,
)
def test_any_chunk_size_and_plan(options, expected):
    assert_close(streamed(STEP, **options)(W, X), expected, atol=1e-4)


@pytest.mark.parametrize("count", [0, 1])
def test_no_rows_and_one_row(count):
    f = lambda w, x: (hidden(w, x), hidden(w, x).sum(0) + 1, x)
    assert_close(streamed(f)(W, X[:count]), jax.jit(f)(W, X[:count]))


def test_trees_axes_keys_keywords_and_every_kind_of_result():
    def f(batch, keys, *, scale):
        noise = jax.vmap(lambda key: jax.random.bits(key, (2,)))(keys)
        halves = (scale * batch["x"].T).astype(jnp.bfloat16)
        gradient = jax.grad(lambda n, x: (x * n).sum(), allow_int=True)(batch["n"], batch["x"])
        more = jax.vmap(jax.random.split)(keys)
        return noise, halves, batch["n"] - batch["n"].max(), more, gradient, keys, jnp.ones(2)

    args = {"x": X.T, "n": np.arange(14)}, jax.random.split(KEY, 14)
    run = jaxcau.streamed(f, ({"x": -1, "n": 0}, 0), chunk_size=4)
    assert_equal(run(*args, scale=jnp.float32(2)), jax.jit(f)(*args, scale=2.0))


def test_a_layer_pools_over_the_whole_source():
    update = jax.vmap(nn.BatchNorm(4).update, out_axes=None)
    layer = jaxcau.streamed(update, chunk_size=4)(X)
    assert_close((layer.mean, layer.var), (0.1 * X.mean(0), 0.9 + 0.1 * X.var(0)))


def test_effects_happen_once_and_see_whole_values():
    seen = []

    def f(w, x):
        jax.debug.callback(seen.append, x.sum())
        return norm(x).max()

    assert_close(streamed(f)(W, X), norm(X).max())
    jax.effects_barrier()
    assert_close(seen, [X.sum()])


def test_a_source_is_read_in_chunks_by_the_passes_that_need_it():
    f = lambda x, y: jnp.sum((x - x.mean(0)).sum(1) * y)
    x, y, unused = Watched(X), Watched(X[:, 0]), Watched(X)
    result = jaxcau.streamed(lambda x, y, _: f(x, y), chunk_size=4)(x, y, unused)
    assert_close(result, f(X, X[:, 0]))
    once = [(0, 4), (4, 8), (8, 12), (12, 14)]
    assert (x.reads, y.reads, unused.reads) == (2 * once, once, [])


@pytest.mark.parametrize("size", [4, 10, 25])
@pytest.mark.parametrize("reverse", [False, True])
def test_each_block_of_a_file_is_read_once_in_a_pass(size, reverse):
    x = Watched(np.array(normal(2, 64, 4)))
    x.chunks = 10, 2
    f = lambda x: lax.cumsum(x, reverse=reverse)
    assert_close(jaxcau.streamed(f, chunk_size=size)(x), f(x.array))
    assert all(start % 10 == 0 for start, _ in x.reads)
    assert sorted(row for read in x.reads for row in range(*read)) == list(range(64))


def test_a_source_may_fill_the_same_buffer_at_each_read():
    class Refilled:
        shape, dtype = (1000,), np.dtype(np.int32)
        buffer = np.empty(100, np.int32)

        def __getitem__(self, rows):
            self.buffer[:] = np.arange(rows.start, rows.stop)
            return self.buffer

    assert jaxcau.streamed(jnp.sum, chunk_size=100)(Refilled()) == 499_500


def test_equal_results_are_arrays_of_their_own():
    first, second = jaxcau.streamed(lambda x: (x + 1, x + 1), chunk_size=4)(X)
    first[:] = 0
    assert_equal(second, X + 1)


def test_what_must_be_whole_is_still_read_in_parts_and_named():
    x = Watched(np.array(normal(2, 8192, 4)))
    with pytest.warns(jaxcau.WholeBatchWarning, match=r"float32\[8192, 4\].* sort at .*\.py:\d+"):
        result = jaxcau.streamed(lambda x: jnp.sort(x, 0), chunk_size=64)(x)
    assert_equal(result, np.sort(x.array, 0))
    assert max(stop - start for start, stop in x.reads) < 8192


def test_the_next_chunk_is_read_while_this_one_runs():
    is_read, waited = threading.Event(), []
    x = Watched(X, on_read=lambda rows: rows.start and is_read.set())

    def wait(rows):
        waited.append(is_read.wait(30))
        return np.asarray(rows)

    def f(x):
        return jax.vmap(lambda row: jax.pure_callback(wait, row, row, vmap_method="sequential"))(x)

    assert_equal(jaxcau.streamed(f, chunk_size=7)(x), X)
    assert waited == [True] * 14


def deep(w, x):
    h = hidden(w, x)
    for _ in range(3):
        h = jnp.tanh(norm(h) @ jnp.tile(w, (8, 8)))
    return narrow(h).mean()


@pytest.mark.parametrize("spills", [False, True])
@pytest.mark.slow
def test_a_deep_network_is_stored_off_the_device_and_not_recomputed(spills, tmp_path):
    rows, on_device, files = np.array(normal(2, 4096, 4)), [], []

    def look(_):
        on_device.append(sum(x.nbytes for x in jax.live_arrays()))
        files.append(len(open_files_under(tmp_path)))

    x, step = Watched(rows, look), jax.value_and_grad(deep)
    reference = jax.jit(step)(W, rows)
    gc.collect()
    before = sum(x.nbytes for x in jax.live_arrays())
    run = streamed(step, 64, spill_to=tmp_path if spills else None)
    assert_close(run(W, x), reference, rtol=1e-3)
    # Only the first pass and the last need the source. One activation has 512 KiB.
    assert len(x.reads) == 2 * 64
    assert max(on_device) - before < 2**17
    assert (max(files) > 0) == spills
    assert not open_files_under(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_limit_picks_the_chunk_size():
    rows, sizes = np.array(normal(2, 4096, 4)), []
    f = lambda w, x: narrow(hidden(w, x)).mean()
    for limit in "32KiB", "128KiB":
        x = Watched(rows)
        assert_close(streamed(f, None, memory_limit=limit)(W, x), f(W, rows))
        sizes.append(x.reads[0][1])
    assert 1 < sizes[0] < sizes[1]
    assert sizes[0] * 32 * 4 < 32 * 2**10


def test_a_second_call_compiles_nothing(tmp_path, capsys):
    streamed(STEP, spill_to=tmp_path, progress=True)(W, X)
    w = 2 * W
    with compilations() as events:
        result = streamed(STEP, spill_to=tmp_path, progress=True)(w, X + 1)
    assert not events
    assert_close(result, jax.jit(STEP)(w, X + 1), atol=1e-4)
    shown = capsys.readouterr().err
    assert "pass 1 of" in shown
    assert "14/14 rows, 0:00:00 left" in shown


def test_refs_are_changed_as_by_the_function():
    def step(outer, xs):
        inner = jax.new_ref(jnp.ones(2))
        inner[0] += xs.sum()
        outer[...] += inner[0]
        inner[1] += jnp.sum(xs * inner[0])
        return jax.freeze(inner)

    outer, xs = jax.new_ref(1.0), np.arange(5.0)
    assert_close(jaxcau.streamed(step, (None, 0), chunk_size=2)(outer, xs), np.array([11.0, 111.0]))
    assert outer[...] == 12


def test_a_view_of_a_tensorstore_is_read_along_the_edges_of_its_blocks():
    layout = tensorstore.ChunkLayout(read_chunk_shape=[10, 4])
    spec = {"driver": "zarr3", "kvstore": "memory://"}
    store = tensorstore.open(spec, create=True, shape=[40, 4], dtype="float32", chunk_layout=layout)
    store.result()[...] = rows = np.array(normal(2, 40, 4))
    view = store.result()[7:].translate_to[0]
    x = Watched(view)
    x.chunk_layout = view.chunk_layout
    assert_close(jaxcau.streamed(jnp.sin, chunk_size=4)(x), np.sin(rows[7:]))
    assert x.reads == [(0, 3), (3, 13), (13, 23), (23, 33)]


def sequences_loss(w, xs):
    h = jnp.tanh(xs @ w)
    return jnp.mean((jax.nn.softmax(h @ h.mT) @ h - h.mean((0, 1))) ** 2)


@pytest.mark.parametrize("in_axes", [(None, 0), "auto"])
@pytest.mark.slow
def test_a_row_that_does_not_fit_is_cut_again(in_axes):
    step, args = jax.grad(sequences_loss), (normal(0, 3, 4), np.asarray(normal(1, 5, 251, 3)))
    assert_close(jaxcau.streamed(step, in_axes, memory_limit="128KiB")(*args), step(*args))


def test_auto_reads_a_file_along_the_axis_that_cuts_the_most():
    class Columns:
        shape, dtype, widths = (3, 5003), np.dtype(np.float32), set()

        def __getitem__(self, index):
            self.widths.add(data[index].shape)
            return data[index]

    data, w = np.asarray(normal(0, 3, 5003)), np.asarray(normal(1, 40, 3))
    f = lambda w, x: jnp.tanh(w @ x).var(1)
    assert_close(jaxcau.streamed(f, "auto", memory_limit="64KiB")(w, Columns()), f(w, data))
    assert all(rows == 3 and columns < 500 for rows, columns in Columns.widths)


def k_means(centres, x):
    def step(centres, _):
        distances = jnp.sum((x[:, None] - centres) ** 2, -1)
        members = jax.nn.one_hot(distances.argmin(1), len(centres))
        return members.T @ x / members.sum(0)[:, None], distances.min(1).mean()

    return jax.lax.scan(step, centres, length=50)


def ridge(w, x):
    return jax.scipy.sparse.linalg.cg(lambda v: x.T @ (x @ v) / len(x) + v, w[0] + x.mean(0))[0]


def dual_ridge(w, x):
    return jax.scipy.sparse.linalg.cg(lambda v: x @ (x.T @ v) / len(x) + v, x @ w[0])[0]


def centred_or_not(w, x):
    def step(h, row):
        h = jax.lax.cond(row[0] > 0, lambda: h - h.mean(0), lambda: jnp.tanh(h + row))
        return h, h[:, 0]

    return jax.lax.scan(step, x, jnp.tile(w, (6, 1)), reverse=True)


@pytest.mark.parametrize("f", [k_means, ridge, dual_ridge, centred_or_not])
@pytest.mark.parametrize("options", [{"chunk_size": 1500}, {"memory_limit": "64KiB"}])
@pytest.mark.slow
def test_a_loop_that_needs_passes_runs_from_python(f, options):
    x = np.asarray(normal(0, 6007, 4)) + 9 * (np.arange(6007) % 3)[:, None].astype(np.float32)
    w, x = (x[:3], x) if f is k_means else (normal(1, 3, 4), x / 9)
    lengths = []
    source = Watched(x, lambda rows: lengths.append(rows.stop - rows.start))
    assert_close(jaxcau.streamed(f, (None, 0), **options)(w, source), jax.jit(f)(w, x), atol=1e-3)
    assert max(lengths) < 2000 and sum(lengths) > len(x) * (f is not centred_or_not)


@pytest.mark.slow
def test_an_accelerator_recomputes_what_would_cross_pcie(monkeypatch):
    monkeypatch.setattr(speed, "machine", lambda: speed.ACCELERATOR)
    rows, step = np.array(normal(2, 1024, 4)), jax.value_and_grad(deep)
    x = Watched(rows, lambda _: None)
    assert_close(streamed(step, 64)(W, x), jax.jit(step)(W, rows), rtol=1e-3)
    # On a CPU only two passes read the source, and the others read what was stored.
    assert len(x.reads) > 10 * 16
