"""Each example's step lowers for CUDA and TPU, with nothing in it that was meant for the CPU."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checkpoints import small_llama
from flax import nnx
from helpers import assert_close, compilations, normal, shaped
from jax.sharding import AxisType

import jaxcau
from examples import (
    bodies,
    contrastive,
    digits,
    finetune,
    flax_step,
    inversion,
    large_image,
    logistic,
    long_context,
    resnet,
    rl,
    vmc,
)
from jaxcau.interop import nnx_chunked

KEY = jax.random.key(0)
OPTIMIZER = optax.sgd(0.02, momentum=0.9)
DIGITS = digits.Digits(shaped(16, 8, 8, 1), shaped(16, dtype=np.int32))


def shapes_of(build, *args, **options):
    return jax.eval_shape(lambda: build(*args, **options))


def bodies_step():
    system = jaxcau.ObjectStack(*bodies.GUESS)
    return bodies.training_step(OPTIMIZER), (
        system,
        shapes_of(OPTIMIZER.init, system),
        shaped(9),
        shaped(9),
    )


def contrastive_step():
    towers = shapes_of(contrastive.build_towers, KEY, 4)
    return contrastive.loss_and_gradient(4), (towers, DIGITS.images)


def digits_step():
    model = shapes_of(digits.build_model, KEY, 2)
    state = jax.eval_shape(lambda model: OPTIMIZER.init(jaxcau.split(model)[0]), model)
    return functools.partial(digits.train_step, optimizer=OPTIMIZER), (model, state, DIGITS, KEY)


def distributed_step():
    step, (model, state, batch, key) = digits_step()
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    rows = jax.NamedSharding(mesh, jax.P("data"))
    batch = jax.tree.map(lambda x: x.update(sharding=rows), batch)
    step = jaxcau.chunked(step, (None, None, 0, None), chunk_size=4, axis_0_is_sharded="data")

    def on_mesh(*args):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return step(*args)

    return on_mesh, (model, state, batch, key)


def finetune_step():
    weights = {name: shaped(*shape) for name, shape in finetune.weight_shapes(1, 12, 8).items()}
    texts = finetune.Texts(shaped(16, 3, dtype=np.int32), shaped(16, 3, dtype=bool))
    step = jaxcau.chunked(finetune.training_step(OPTIMIZER), (None, None, 0, None), chunk_size=4)
    return step, (weights, jax.eval_shape(OPTIMIZER.init, weights), (texts, texts), KEY)


def nnx_step():
    def build():
        model = flax_step.Network(2, nnx.Rngs(0))
        return model, nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)

    graph, state = nnx.split(nnx.eval_shape(build))

    def step(state, batch):
        objects = nnx.merge(graph, state)
        loss = nnx_chunked(flax_step.train_step, (None, None, 0), chunk_size=4)(*objects, batch)
        return loss, nnx.state(objects)

    return step, (state, DIGITS)


def inversion_step():
    step = jaxcau.chunked(jax.grad(inversion.misfit), (None, 0), chunk_size=10)
    return step, (shaped(8, 8), shaped(40, len(inversion.SOURCES), inversion.MICROPHONES))


def large_image_step():
    def step(image, model):
        return jax.grad(large_image.confidence, has_aux=True)(image, model.eval())

    return jaxcau.chunked(step, (0, None), chunk_size=32), (shaped(128, 8, 3), resnet_step()[1][0])


def long_context_step():
    step = jaxcau.chunked(jax.grad(long_context.loss), (None, 0), chunk_size=4)
    return step, (long_context.stacked(small_llama()), shaped(16, dtype=np.int32))


def logistic_step():
    """The script streams it from Python, which cannot be exported. `chunked` has the same cuts."""
    step = jaxcau.chunked(jax.value_and_grad(logistic.loss), (None, 0, 0), chunk_size=4)
    return step, ({"weight": shaped(3), "bias": shaped()}, shaped(16, 3), shaped(16, dtype=bool))


def resnet_step():
    model = shapes_of(resnet.ResNet18, 5, width=2, key=KEY)
    return lambda model, image: model.eval()(image), (model, shaped(32, 32, 3))


def resnet_in_chunks_step():
    """As `resnet_vs_pytorch.run_jaxcau` has it. That module needs PyTorch."""

    def step(model, images):
        return jaxcau.vmap_chunked(model.call_and_update, out_axes=(0, None), chunk_size=3)(images)

    return step, (resnet_step()[1][0], shaped(6, 32, 32, 3))


def rl_step():
    train = jax.vmap(functools.partial(rl.train, updates=2, num_mazes=3))
    return train, (shapes_of(jax.random.split, KEY),)


def vmc_step():
    log_psi = shapes_of(vmc.build_log_psi, KEY, 3)
    state = jax.eval_shape(OPTIMIZER.init, log_psi)
    return vmc.training_step(OPTIMIZER, chunk_size=4), (log_psi, state, shaped(16, 3), KEY)


STEPS = {
    "bodies": bodies_step,
    "contrastive": contrastive_step,
    "digits": digits_step,
    "distributed": distributed_step,
    "finetune": finetune_step,
    "flax_step": nnx_step,
    "inversion": inversion_step,
    "large_image": large_image_step,
    "long_context": long_context_step,
    "logistic": logistic_step,
    "resnet": resnet_step,
    "resnet_vs_pytorch": resnet_in_chunks_step,
    "rl": rl_step,
    "vmc": vmc_step,
}


def exporter(step, args):
    """A function from platforms to the step's StableHLO. The step is traced once for them all."""
    leaves, structure = jax.tree.flatten(args)
    flat = jax.jit(lambda *leaves: jax.tree.leaves(step(*structure.unflatten(leaves))))
    return lambda *platforms: jax.export.export(flat, platforms=platforms)(*leaves).mlir_module()


def cpu_calls(text):
    """The custom calls other than those that annotate shardings, or are a QR on CUDA or TPU."""
    allowed = r"Sharding$|xla\.sdy\.|cusolver_|Qr$|ProductOfElementaryHouseholderReflectors$"
    targets = set(re.findall(r"custom_call @([\w.]+)", text))
    return {name for name in targets if not re.match(allowed, name)}


def convolution_orders(text):
    return set(re.findall(r"stablehlo\.convolution.*dim_numbers = (\S+\]?.*?\]), window", text))


def chunk_sizes(text):
    """The numbers of rows that are sliced from a matrix with 64 columns."""
    return set(map(int, re.findall(r"dynamic_slice.*sizes = \[(\d+), 64\]", text)))


def test_every_example_has_a_step_here():
    scripts = Path(bodies.__file__).parent.glob("[a-z]*.py")
    assert {script.stem for script in scripts} == set(STEPS)


@pytest.mark.parametrize("name", STEPS)
def test_a_step_lowers_with_nothing_for_the_cpu(name):
    export = exporter(*STEPS[name]())
    with compilations() as compiled:
        texts = [export("cuda"), export("tpu")]
    assert not compiled
    for text in texts:
        assert not cpu_calls(text)
        if name in ("distributed", "flax_step"):  # Gradients of convolutions, in loops.
            assert convolution_orders(text) == orders_without_chunks()


@functools.cache
def orders_without_chunks():
    """The orders of axes that JAX itself gives a convolution and its two gradients."""

    def loss(x, kernel):
        order = "NHWC", "HWIO", "NHWC"
        y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=order)
        return jnp.sum(y**2)

    args = shaped(4, 8, 8, 2), shaped(3, 3, 2, 2)
    return convolution_orders(exporter(jax.grad(loss, (0, 1)), args)("cuda"))


def test_only_the_cpu_gets_its_order_of_convolution_axes():
    export, fast = exporter(*distributed_step()), "[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]"
    assert convolution_orders(export("cpu")) == {fast} < orders_without_chunks()
    assert convolution_orders(export("cpu", "cuda", "tpu")) == orders_without_chunks()


def test_lapack_is_found_where_it_is():
    step = jaxcau.chunked(jnp.linalg.cholesky, chunk_size=4)
    export = exporter(step, [shaped(16, 3, 3)])
    assert cpu_calls(export("cpu")) == {"lapack_spotrf_ffi"}
    assert not cpu_calls(export("tpu"))


def wide_loss(weight, xs):
    h = jnp.tanh(xs @ weight)
    return jnp.mean((h - h.mean(0)) ** 2)


@pytest.mark.parametrize("platforms", [["cuda"], ["tpu"], ["cpu", "cuda"]], ids="+".join)
def test_a_memory_limit_is_not_planned_for_the_cpu(platforms):
    step = jaxcau.chunked(jax.grad(wide_loss), (None, 0), memory_limit="1GiB")
    export = exporter(step, (shaped(64, 1024), shaped(2**22, 64)))
    (for_the_cache,) = chunk_sizes(export("cpu"))
    warns = pytest.warns(UserWarning, match=f"estimate, .* here for {' and '.join(platforms)}")
    with compilations() as compiled, warns:
        size = max(chunk_sizes(export(*platforms)))
    assert not compiled
    assert for_the_cache * 1024 * 4 <= 16 * 2**20 < size * 1024 * 4 < 2**30
    assert chunk_sizes(export("cpu")) == {for_the_cache}


def test_a_step_for_several_platforms_runs_on_the_cpu():
    args = normal(0, 64, 256) / 8, normal(1, 4096, 64)
    step = jax.jit(jaxcau.chunked(jax.grad(wide_loss), (None, 0), memory_limit="4MiB"))
    with pytest.warns(UserWarning, match="memory_limit is applied to an estimate"):
        exported = jax.export.export(step, platforms=["cuda", "cpu", "tpu"])(*args)
    assert "stablehlo.while" in exported.mlir_module()
    assert "4096x256xf32" not in exported.mlir_module()
    assert_close(exported.call(*args), jax.jit(jax.grad(wide_loss))(*args), atol=1e-8)
