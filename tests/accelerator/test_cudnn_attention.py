"""cuDNN's kernels cannot be compiled without a driver, so stand-ins take their place.

On the CPU they compute attention in plain JAX. For the H100 they are opaque calls.
"""

import jax
import jax.numpy as jnp
import pytest
from compiling import on_h100
from helpers import assert_close, normal
from jax.interpreters import mlir

import jaxcau
from benchmarks import programs
from benchmarks.counting import count_products
from benchmarks.described import GIB, placed, total_bytes
from jaxcau.jaxprs import known, traits
from jaxcau.jaxprs.tracing import all_equations

FORWARD, BACKWARD = map(known.primitive_named, traits.FUSED_ATTENTION)
BF16 = jnp.bfloat16


def plain(q, k, v, bias, lengths):
    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    given = {
        "bias": bias if bias.size else None,
        "key_value_seq_lengths": lengths if lengths.size else None,
    }
    return jax.nn.dot_product_attention(q, k, v, **given).astype(BF16)


def forward_on_a_cpu(q, k, v, bias, _, lengths, *rest, is_training, **params):
    statistics = jnp.zeros((len(q), q.shape[2], q.shape[1]))
    return [plain(q, k, v, bias, lengths), statistics][: 1 + is_training]


def backward_on_a_cpu(q, k, v, bias, _, lengths, *rest, variadic_args, **params):
    _, pull_back = jax.vjp(lambda *xs: plain(*xs, lengths), q, k, v, bias)
    return pull_back(rest[6])[: 3 + variadic_args[1]]


def opaque(primitive):
    def call(*operands, **params):
        avals = primitive.abstract_eval(*map(jax.typeof, operands), **params)[0]
        return jax.ffi.ffi_call("cu_lu_pivots_to_permutation", avals)(*operands)

    return call


for primitive, on_a_cpu in (FORWARD, forward_on_a_cpu), (BACKWARD, backward_on_a_cpu):
    mlir.register_lowering(primitive, mlir.lower_fun(on_a_cpu), platform="cpu")
    mlir.register_lowering(primitive, mlir.lower_fun(opaque(primitive)), platform="cuda")


def gradient(**options):
    def loss(weights, x, lengths):
        w, bias = weights
        q = (x @ w).reshape(*x.shape[:2], 2, 16)
        own = {"bias": bias} if options.get("has_bias") else {}
        own |= (
            dict.fromkeys(["query_seq_lengths", "key_value_seq_lengths"], lengths)
            if options.get("is_padded")
            else {}
        )
        mixed = jax.nn.dot_product_attention(q, q, q, implementation="cudnn", **own)
        return jnp.mean(mixed.astype(jnp.float32) ** 2)

    return jax.grad(loss)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("options", [{}, {"has_bias": True}, {"is_padded": True}], ids=str)
@pytest.mark.parametrize("biases", [1, 12])
def test_it_is_cut_along_the_batch(options, biases, devices):
    weights = normal(0, 32, 32, dtype=BF16) / 4, normal(1, biases, 2, 8, 8, dtype=BF16)
    args = weights, normal(2, 12, 8, 32, dtype=BF16), jnp.arange(12) % 7 + 2
    f, expected = gradient(**options), jax.jit(gradient(**options))(*args)
    with jax.set_mesh(jax.make_mesh((devices,), "data", (jax.sharding.AxisType.Auto,))):
        cut = jaxcau.chunked(f, (None, 0, 0), chunk_size=2, axis_0_is_sharded=True)
        assert "holds whole bfloat16[12, 8," not in jaxcau.explain(cut, *args)
        assert_close(jax.jit(cut)(*args), expected, rtol=0.03, atol=3e-4)


def test_a_kernel_with_dropout_is_held_whole():
    def f(x):
        params = jax.make_jaxpr(gradient())(
            (x[0, 0, 0, :1].repeat(1024).reshape(32, 32), None), x.reshape(-1, 8, 32), None
        )
        (eqn,) = (eqn for eqn in all_equations(params) if eqn.primitive is FORWARD)
        unused = [jnp.zeros(0, BF16)] * 7
        return FORWARD.bind(x + 1, x, x, *unused, **eqn.params | {"dropout_rate": 0.1})[0].sum()

    with pytest.warns(jaxcau.WholeBatchWarning, match="dot_product_attention"):
        jax.jit(jaxcau.chunked(f, chunk_size=8)).lower(on_h100(4096, 8, 2, 16, dtype=BF16))


def test_the_rest_of_a_decoder_is_still_cut_along_the_tokens():
    f, shapes = programs.decoder_8b(attention="cudnn")
    step = jaxcau.jit(f, memory="76GiB")
    lowered = step.lower(*placed(shapes))
    assert total_bytes(lowered.compile()) <= 76 * GIB
    assert count_products(lowered) <= 1.7 * count_products(jax.jit(f).lower(*placed(shapes)))
    text = lowered.as_text()
    assert (
        "131072x14336" not in text and "131071x128256" not in text and "131072x128256" not in text
    )
