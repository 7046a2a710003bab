"""The agents learn to remember the sign, and the two vmaps mean what the example says."""

import jax
import numpy as np
import pytest
from helpers import assert_close, assert_equal

from examples import rl


@pytest.mark.slow
def test_every_seed_learns_with_statistics_of_its_own():
    agents, before, after = rl.main(seeds=2, updates=100, mazes=32)
    assert np.max(before) < 0.5
    assert np.min(after) > 0.9
    assert_equal(agents.norm.count, np.full((2, 3), 100 * rl.TIME_LIMIT * 32))
    assert not np.array_equal(*agents.norm.mean)
    assert agents.memory.hidden.shape[:2] == (2, 32)


def test_the_end_of_an_episode_resets_only_that_memory():
    @jax.jit
    def play(key):
        agent, _, steps = rl.roll_out(*rl.start(rl.Agent(key, features=4), key, 64), key)
        return agent.memory.hidden, steps.done[-1]

    hidden, done = map(np.asarray, play(jax.random.key(0)))
    assert 0 < done.sum() < len(done)
    assert_equal((hidden == 0).all(1), done)


def test_returns_stop_at_the_end_of_an_episode():
    zeros, rewards = np.zeros((4, 1)), np.array([[1.0], [2.0], [3.0], [9.0]])
    values, done = np.array([[0.0], [0.0], [0.0], [4.0]]), np.array([[0], [1], [0], [0]], bool)
    loss = jax.jit(rl.actor_critic_loss)(rl.Step(zeros, zeros, values, rewards, done), 0.5)
    assert_close(loss, 0.5 * np.mean(np.square([1 + 0.5 * 2, 2, 3 + 0.5 * 4])))
