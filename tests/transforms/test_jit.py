"""`jaxcau.jit` is `jax.jit`, and the total on a device stays within `memory`."""

import dataclasses
import functools
import logging
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, compilations, normal, shaped
from jax.sharding import AxisType

import jaxcau

MIB = 2**20
W, X = np.asarray(normal(0, 8, 8)) / 4, np.asarray(normal(1, 1004, 8))


def loss(w, x, power=2):
    h = jnp.tanh(x @ w)
    return jnp.mean(jnp.sin(h @ h.T).sum(1) ** power) / 1e3  # Each such array has 4 MB.


def step(w, x, power=2):
    return w - 0.1 * jax.grad(loss)(w, x, power)


def total(compiled):
    own = compiled.memory_analysis()
    passed = own.argument_size_in_bytes + own.output_size_in_bytes - own.alias_size_in_bytes
    return passed + own.temp_size_in_bytes


def test_what_does_not_fit_is_cut_and_logged(caplog):
    fitted = jaxcau.jit(step, memory="1MiB")
    with caplog.at_level(logging.INFO, "jaxcau"):
        assert_close(fitted(W, X), jax.jit(step)(W, X), atol=1e-5)
    (line,) = caplog.messages
    assert re.search(r"about [\d.]+ MiB whole.* in chunks of \d+: .* in all, for \d+% more", line)
    with compilations() as compiled:
        assert total(fitted.lower(W, X).compile()) <= MIB
        assert "1004 rows in chunks of" in jaxcau.explain(fitted, W, X)
        fitted(W, X)
    assert not compiled


def test_what_fits_is_the_program_of_jax_and_is_compiled_once(caplog):
    fitted, args = jaxcau.jit(step, donate_argnums=0), jax.device_put((W, X))
    with compilations() as compiled, caplog.at_level(logging.INFO, "jaxcau"):
        fitted(fitted(*args), args[1])
    assert len(compiled) == 1 and not caplog.messages
    assert args[0].is_deleted()
    assert fitted.lower(W, X).as_text() == jax.jit(step, donate_argnums=0).lower(W, X).as_text()


def test_the_limit_is_exact():
    f = lambda x: jnp.sort(x * x.T).sum()
    size = total(jax.jit(f).lower(x := shaped(512, 512)).compile())
    assert "all at once" in jaxcau.explain(jaxcau.jit(f, memory=size), x)
    assert total(jaxcau.jit(f, memory=size - 1).lower(x).compile()) < size


@pytest.mark.parametrize("options", [{"static_argnums": 2}, {"static_argnames": "power"}])
def test_each_signature_has_its_own_plan(options):
    fitted, plain = jaxcau.jit(step, memory=MIB, **options), jax.jit(step, **options)
    calls = [(X[:9], 2), (X, 2), (X, 3), (X[:9], 2)]
    for x, power in calls:
        assert_close(fitted(W, x, power=power), plain(W, x, power), atol=1e-5)
        assert total(fitted.lower(W, x, power=power).compile()) <= MIB
    with compilations() as compiled:
        for x, power in calls:
            fitted(W, x, power=power)
    assert not compiled


def test_a_change_of_jaxs_settings_is_a_new_signature():
    fitted = jaxcau.jit(lambda n: jnp.arange(3) * n)
    assert fitted(2).dtype == np.int32
    with jax.enable_x64():
        assert fitted(2).dtype == np.int64
    jax.clear_caches()
    assert fitted(3).tolist() == [0, 3, 6]


def test_as_a_decorator_and_on_a_method():
    class Model:
        power = 3

        @jaxcau.jit(memory=MIB, static_argnums=0)
        def update(self, w, *, x):
            """One step."""
            return {"w": step(w, x, self.power), "one": 1, "none": None}

    expected = {"w": jax.jit(step, static_argnums=2)(W, X, 3), "one": 1, "none": None}
    assert_close(result := Model().update(W, x=X), expected, atol=1e-5)
    assert isinstance(result["one"], jax.Array)
    assert Model.update.__doc__ == "One step."


def test_eval_shape_plans_nothing_and_clear_cache_forgets():
    fitted = jaxcau.jit(lambda x: x + 1)
    with compilations() as compiled:
        assert fitted.eval_shape(shaped(2**20, 2**20)).shape == (2**20, 2**20)
    assert not compiled
    fitted(W)
    fitted.clear_cache()
    with compilations() as compiled:
        fitted(W)
    assert len(compiled) == 1


def test_arguments_that_do_not_fit_are_refused_at_once_and_donation_helps():
    f, x = lambda x: 2 * x, shaped(3 * MIB // 16)
    with compilations() as compiled, pytest.raises(ValueError, match=r"donate_argnums.*streamed"):
        jaxcau.jit(f, memory=MIB).lower(x)
    assert not compiled
    assert total(jaxcau.jit(f, memory=MIB, donate_argnums=0).lower(x).compile()) <= MIB


def test_constants_count():
    table = np.ones(MIB // 4, np.float32)
    with pytest.raises(ValueError, match=r"constants alone take 1\.0 MiB") as refusal:
        jaxcau.jit(lambda i: jax.jit(lambda i: jnp.asarray(table)[i])(i), memory=MIB)(3)
    assert refusal.value.needed is None


def test_a_refusal_names_a_memory_that_is_enough():
    f, x = lambda x: jnp.sort((x[:, None] * x).ravel())[7], shaped(512)
    with pytest.raises(ValueError, match=r"No plan fits memory=9000\. .* needs (\d+)") as caught:
        jaxcau.jit(f, memory=9000).lower(x)
    needed = int(re.search(r"needs (\d+)", str(caught.value))[1])
    assert total(jaxcau.jit(f, memory=needed).lower(x).compile()) <= needed


def wide(w, x):
    h = jnp.tanh(jnp.tile(x @ w, 64))
    return jnp.mean(jnp.sort(h - h.mean(0)) ** 3)


@pytest.mark.parametrize("how", ["Auto", "Explicit", "in_shardings"])
def test_shardings_come_from_the_arguments(how):
    f, x = jax.value_and_grad(wide), np.asarray(normal(1, 4096, 8))
    mesh = jax.make_mesh((4,), ("data",), (getattr(AxisType, how, AxisType.Auto),))
    shardings = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("data"))
    options = {how: shardings} if how == "in_shardings" else {}
    args = (W, x) if options else jax.device_put((W, x), shardings)
    fitted = jaxcau.jit(f, memory=MIB, **options)
    compiled = fitted.lower(*args).compile()
    assert total(compiled) <= MIB and "all-gather" not in compiled.as_text()
    assert_close(fitted(*args), jax.jit(f)(W, x), atol=1e-5)


def test_another_sharding_is_checked_again():
    mesh, x = jax.make_mesh((4,), ("data",), (AxisType.Auto,)), np.ones(MIB // 2, np.float32)
    fitted = jaxcau.jit(jnp.sum, memory=MIB)
    assert fitted(jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))) == len(x)
    with pytest.raises(ValueError, match=r"alone take 2\.0 MiB"):
        fitted(jax.device_put(x, jax.NamedSharding(mesh, jax.P())))


@pytest.mark.parametrize(
    "transform", [jax.grad, lambda f: f, functools.partial(jax.vmap, in_axes=(0, None))]
)
def test_under_another_transformation_it_is_chunked(transform):
    w = np.stack([W, -W / 2]) if isinstance(transform, functools.partial) else W
    compiled = jax.jit(transform(jaxcau.jit(loss, memory=MIB))).lower(w, X).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= MIB
    assert_close(compiled(w, X), jax.jit(transform(loss))(w, X), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"memory": "lots"}, ValueError, "memory must be None, a positive number"),
        ({"progress": 1}, TypeError, "progress must be True or False"),
        ({"memory_limit": 5}, TypeError, "takes memory="),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        jaxcau.jit(step, **options)


SECOND_PROCESS = """
import sys, jax, jax.numpy as jnp, numpy as np, jaxcau
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split("/")[-1]))
def loss(w, x):
    h = jnp.tanh(x @ w)
    h = jax.lax.scan(lambda h, _: (jax.nn.softmax(h @ h.T) @ (h - h.mean(0)), None), h, length=5)[0]
    return jnp.sum(jnp.roll(h, 1, 0) * h)
step = jaxcau.jit(jax.grad(loss), memory="1MiB")
step(np.eye(8, dtype="f"), np.ones((1004, 8), "f"))
print(events.count("cache_hits"), events.count("cache_misses"))
"""


@pytest.mark.slow
def test_with_a_persistent_cache_a_second_process_compiles_nothing(tmp_path):
    def hits_and_misses(seed):
        command = [sys.executable, "-c", SECOND_PROCESS, str(tmp_path)]
        env = os.environ | {"PYTHONHASHSEED": seed}
        return [int(n) for n in subprocess.check_output(command, env=env).split()]

    hits, misses = hits_and_misses("1")
    assert hits == 0 < misses
    assert hits_and_misses("2") == [misses, 0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Holder:
    w: jax.Array


@pytest.mark.parametrize("around", [lambda f: f, jax.jit])
def test_a_change_in_place_that_would_be_lost_warns(around):
    def update(holder, x):
        holder.w = step(holder.w, x)
        return holder

    with pytest.warns(jaxcau.DroppedUpdateWarning, match=r"args\[0\]\.w in place"):
        around(jaxcau.jit(lambda holder, x: update(holder, x).w.sum()))(Holder(W), X[:9])
    assert_close(around(jaxcau.jit(update))(Holder(W), X[:9]).w, jax.jit(step)(W, X[:9]))
