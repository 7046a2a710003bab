"""Train recurrent agents by actor-critic in a T-maze, with several seeds at once.

A sign at the start of a corridor says which way to turn at its far end, so the agent has to
remember it. The sensors have very different offsets and scales.

Everything is written for one agent in one maze. The inner `vmap` is over mazes: they share the
parameters and the observation statistics, and each has its own hidden vector. The outer one is over
seeds, which share nothing.
"""

import argparse
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcau
from jaxcau import nn

# The environment

FORWARD, LEFT, RIGHT = range(3)
SHORTEST, LONGEST, TIME_LIMIT = 2, 5, 16
BUMP_REWARD = -0.05
# The sensors read the sign, whether this is the junction, and the time.
SENSOR_OFFSETS = np.array([20.0, -3.0, 1000.0], np.float32)
SENSOR_SCALES = np.array([0.01, 0.1, 50.0], np.float32)


class Maze(NamedTuple):
    goal: jax.Array
    """LEFT or RIGHT."""
    distance: jax.Array
    """From the agent to the junction."""
    time: jax.Array


def new_maze(key: jax.Array) -> Maze:
    goal, distance = jax.random.randint(
        key, (2,), jnp.array([LEFT, SHORTEST]), jnp.array([RIGHT, LONGEST]) + 1
    )
    return Maze(goal, distance, jnp.zeros((), int))


def observe(maze: Maze) -> jax.Array:
    sign = jnp.where(maze.goal == LEFT, -1, 1) * (maze.time == 0)
    return SENSOR_OFFSETS + SENSOR_SCALES * jnp.array([sign, maze.distance == 0, maze.time], float)


def move(maze: Maze, action: jax.Array) -> tuple[Maze, jax.Array, jax.Array]:
    """The next state, the reward, and whether the episode is over. The correct turn earns 1."""
    at_junction, turns = maze.distance == 0, action != FORWARD
    arrives, bumps = at_junction & turns, at_junction != turns
    reward = (arrives & (action == maze.goal)) + BUMP_REWARD * bumps
    maze = Maze(maze.goal, maze.distance - (~at_junction & ~turns), maze.time + 1)
    return maze, reward, arrives | (maze.time == TIME_LIMIT)


# The agent


class Agent(jaxcau.Layer):
    """A map from one observation to the logits of the actions and the value of the state."""

    norm: nn.RunningNorm
    memory: nn.GRUCell
    head: nn.Linear

    def __init__(self, key: jax.Array, features: int = 32) -> None:
        memory_key, head_key = jax.random.split(key)
        self.norm = nn.RunningNorm(len(SENSOR_SCALES), clip=5.0)
        self.memory = nn.GRUCell(len(SENSOR_SCALES), features, key=memory_key)
        self.head = nn.Linear(features, 3 + 1, key=head_key)

    def _call_and_update(self, observation: jax.Array) -> tuple[tuple[jax.Array, jax.Array], Self]:
        x, norm = self.norm.call_and_update(observation)
        x, memory = self.memory.call_and_update(x)
        outputs = self.head(x)
        return (outputs[:-1], outputs[-1]), self.replace(norm=norm, memory=memory)


class Step(NamedTuple):
    log_probability: jax.Array
    entropy: jax.Array
    value: jax.Array
    reward: jax.Array
    done: jax.Array


def act(agent: Agent, maze: Maze, key: jax.Array) -> tuple[Agent, Maze, Step]:
    """One step in one maze. At the end of an episode, the maze and the memory start afresh."""
    action_key, maze_key = jax.random.split(key)
    (logits, value), agent = agent.call_and_update(observe(maze))
    action = jax.random.categorical(action_key, logits)
    maze, reward, done = move(maze, action)

    # Only the carries: a `where` over the whole agent would give each maze its own parameters.
    agent = jaxcau.map_carry(lambda hidden: jnp.where(done, 0, hidden), agent)
    maze = jax.tree.map(functools.partial(jnp.where, done), new_maze(maze_key), maze)
    log_probabilities = jax.nn.log_softmax(logits)
    entropy = -jnp.sum(jnp.exp(log_probabilities) * log_probabilities)
    return agent, maze, Step(log_probabilities[action], entropy, value, reward, done)


def start(agent: Agent, key: jax.Array, num_mazes: int) -> tuple[Agent, Maze]:
    """New mazes, and the agent with an empty memory for each."""
    agent = jaxcau.map_carry(lambda hidden: jnp.zeros((num_mazes, hidden.shape[-1])), agent)
    return agent, jax.vmap(new_maze)(jax.random.split(key, num_mazes))


def roll_out(agent: Agent, mazes: Maze, key: jax.Array) -> tuple[Agent, Maze, Step]:
    """TIME_LIMIT steps in every maze. The arrays of the `Step` have shape (time, mazes)."""
    axes = jaxcau.axes(agent)
    act_in_all = jax.vmap(act, in_axes=(axes, 0, 0), out_axes=(axes, 0, 0))

    def step(state: tuple[Agent, Maze], keys: jax.Array) -> tuple[tuple[Agent, Maze], Step]:
        agent, mazes, record = act_in_all(*state, keys)
        return (agent, mazes), record

    keys = jax.random.split(key, (TIME_LIMIT, len(mazes.time)))
    (agent, mazes), steps = jax.lax.scan(step, (agent, mazes), keys)
    return agent, mazes, steps


# Training


def actor_critic_loss(steps: Step, discount: float = 0.95) -> jax.Array:
    """The last step only lends its value, as the estimate of all later rewards."""

    def look_back(later: jax.Array, step: Step) -> tuple[jax.Array, jax.Array]:
        total = step.reward + discount * jnp.where(step.done, 0, later)
        return total, total

    last_value = jax.lax.stop_gradient(steps.value[-1])
    steps = jax.tree.map(lambda values: values[:-1], steps)
    _, returns = jax.lax.scan(look_back, last_value, steps, reverse=True)
    advantages = returns - steps.value
    actor = -steps.log_probability * jax.lax.stop_gradient(advantages)
    return jnp.mean(actor + 0.5 * advantages**2 - 0.01 * steps.entropy)


def mean_return(agent: Agent, key: jax.Array, episodes: int = 512) -> jax.Array:
    """Over whole episodes, with the observation statistics held fixed."""
    start_key, key = jax.random.split(key)
    *_, steps = roll_out(*start(agent.eval(), start_key, episodes), key)
    in_first_episode = jnp.cumsum(steps.done, 0) - steps.done == 0
    return jnp.sum(steps.reward, 0, where=in_first_episode).mean()


def train(key: jax.Array, updates: int, num_mazes: int) -> tuple[Agent, jax.Array, jax.Array]:
    """One seed's trained agent, and its mean return before and after."""
    agent_key, start_key, test_key, key = jax.random.split(key, 4)
    untrained = Agent(agent_key)
    agent, mazes = start(untrained, start_key, num_mazes)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-2))

    def loss(params: Agent, rest: Agent, mazes: Maze, key: jax.Array) -> tuple[jax.Array, Any]:
        agent, mazes, steps = roll_out(jaxcau.merge(params, rest), mazes, key)
        return actor_critic_loss(steps), (agent, mazes)

    def update(state: Any, key: jax.Array) -> tuple[Any, None]:
        agent, mazes, opt_state = state
        params, rest = jaxcau.split(agent)
        grads, (agent, mazes) = jax.grad(loss, has_aux=True)(params, rest, mazes, key)
        changes, opt_state = optimizer.update(grads, opt_state)
        return (jaxcau.merge(optax.apply_updates(params, changes), agent), mazes, opt_state), None

    state = agent, mazes, optimizer.init(jaxcau.split(agent)[0])
    (agent, _, _), _ = jax.lax.scan(update, state, jax.random.split(key, updates))
    return agent, mean_return(untrained, test_key), mean_return(agent, test_key)


def main(seeds: int = 4, updates: int = 300, mazes: int = 32) -> tuple[Agent, jax.Array, jax.Array]:
    """Train, and return what `train` does, with a leading axis of seeds."""
    train_all = jax.jit(jax.vmap(functools.partial(train, updates=updates, num_mazes=mazes)))
    agents, before, after = train_all(jax.random.split(jax.random.key(0), seeds))
    print("Mean return. The best is 1, and guessing the turn earns 0.5.")
    for seed in range(seeds):
        print(f"seed {seed}: {before[seed]:5.2f} before, {after[seed]:5.2f} after")
    return agents, before, after


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--updates", type=int, default=300)
    parser.add_argument("--mazes", type=int, default=32)
    main(**vars(parser.parse_args()))
