"""Short runs of the contrastive, Monte Carlo, unlike-bodies and two-process examples."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal
from pooling_cases import KEY

from examples import bodies, contrastive, distributed, vmc


def test_the_contrastive_gradient_is_that_of_the_whole_score_matrix():
    def by_hand(towers, images):
        def embed(tower, halves):
            first, _, last = tower
            ys = jax.nn.relu(halves @ first.weight + first.bias) @ last.weight + last.bias
            return ys / jnp.linalg.norm(ys, axis=1, keepdims=True)

        tops, bottoms = map(embed, towers, images.reshape(-1, 2, 32).swapaxes(0, 1))
        return -jnp.diag(jax.nn.log_softmax(tops @ bottoms.T / contrastive.TEMPERATURE)).mean()

    args = contrastive.build_towers(KEY, 16), normal(0, 10, 8, 8, 1)
    expected = jax.jit(jax.value_and_grad(by_hand))(*args)
    assert_close(contrastive.loss_and_gradient(4)(*args), expected, atol=1e-4)


@pytest.mark.slow
def test_the_towers_learn_to_match_halves():
    # By chance it would be 3%.
    assert contrastive.main(steps=40, batch_size=512, chunk_size=128, width=32) > 0.15


@pytest.mark.slow
def test_monte_carlo_finds_the_ground_state():
    energy = vmc.main(steps=150, num_spins=6, num_samples=500, chunk_size=100)
    spins = 1 - 2 * (np.arange(64)[:, None] >> np.arange(6) & 1)
    one_flip_apart = spins @ spins.T == 4
    hamiltonian = -np.diag((spins * np.roll(spins, 1, 1)).sum(1)) - vmc.FIELD * one_flip_apart
    lowest = np.linalg.eigvalsh(hamiltonian)[0]
    assert_close(vmc.exact_energy(6), lowest)
    assert_close(energy, lowest, rtol=5e-3)


@pytest.mark.slow
def test_the_fit_recovers_every_body():
    assert_close(list(bodies.main()), bodies.TRUTH, atol=0.1)


@pytest.mark.slow
def test_two_processes_give_the_losses_of_one():
    alone, (first, second) = distributed.compare(processes=2, steps=5, width=4, memory="300KB")
    assert_close(first.losses, alone.losses)
    assert alone.losses[-1] < alone.losses[0]
    assert first == second and "in chunks of" in first.plan
    assert "all at once" in alone.plan
    total = re.search(r"([\d,]+) bytes in all, of memory=300,000", first.plan)
    assert int(total[1].replace(",", "")) <= 300_000
