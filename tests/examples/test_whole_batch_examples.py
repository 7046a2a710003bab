"""Short runs of the examples of `chunked` and `streamed`."""

import re

import jax
import numpy as np
import pytest
from helpers import assert_close, normal
from scipy import optimize, special

from examples import finetune, flax_step, logistic


@pytest.mark.slow
def test_the_flax_losses_are_equal_step_by_step():
    whole, chunked = flax_step.main(epochs=2, width=4)
    assert_close(chunked, whole)
    assert whole[-1] < 0.8 * whole[0]


@pytest.mark.slow
def test_fine_tuning_a_small_encoder_lowers_the_loss_in_less_memory(monkeypatch, capsys):
    """It has random weights, and a token for each character, so that nothing is downloaded."""
    shapes = finetune.weight_shapes(depth=1, width=24, words=128)
    weights = {
        name: normal(seed, *shape) / 20 + name.endswith("Norm.weight")
        for seed, (name, shape) in enumerate(shapes.items())
    }

    def tokenize(texts):
        tokens = np.array([list(text[-12:].ljust(12, "\0").encode()) for text in texts])
        return finetune.Texts(tokens, tokens > 0)

    monkeypatch.setattr(finetune, "download", lambda: (weights, tokenize))
    losses = finetune.main(steps=20, batch_size=256, chunk_size=16)
    pairs = tuple(map(tokenize, finetune.dates(256, np.random.default_rng(0))))
    key = jax.random.fold_in(jax.random.key(0), 0)
    assert_close(losses[0], jax.jit(finetune.info_nce)(weights, pairs, key))
    assert losses[-1] < losses[0]
    whole, chunked = map(int, re.findall(r"(\d+) MiB", capsys.readouterr().out))
    assert chunked < whole / 5


def test_logistic_regression_over_a_file_finds_the_minimum(tmp_path):
    x, y = logistic.write_data(tmp_path, 20_000)
    params, exact = logistic.fit(x, y), x.astype(np.float64)
    rows = (exact - exact.mean(0)) / exact.std(0)

    def gradient(point):
        errors = special.expit(rows @ point[1:] + point[0]) - y
        return [errors.mean(), *(errors @ rows / len(y) + logistic.PENALTY * point[1:])]

    point = optimize.root(gradient, np.zeros(1 + x.shape[1])).x
    assert_close(params, {"weight": point[1:], "bias": point[0]}, atol=5e-3)
