"""Variational Monte Carlo for the ground state of a ring of spins in a transverse field.

    H = -Σ Z(i) Z(i+1) - field Σ X(i)

For a real wave function, the energy's gradient is 2 ⟨(E_loc - ⟨E_loc⟩) ∇ log ψ⟩ over samples from
ψ². It is written here for one sample. In chunks, the first pass finds the local energies, which
cost a network evaluation for each spin, and stores that one number for each sample.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from tqdm import trange

import jaxcau
from jaxcau import nn

FIELD = 1.0


def build_log_psi(key: jax.Array, num_spins: int) -> nn.Sequential:
    """A restricted Boltzmann machine."""
    linear = nn.Linear(num_spins, 2 * num_spins, use_bias=False, key=key)
    return nn.Sequential(linear.replace(weight=0.1 * linear.weight), sum_log_cosh)


def sum_log_cosh(x: jax.Array) -> jax.Array:
    return jnp.sum(jnp.logaddexp(x, -x))


def local_energy(log_psi: nn.Sequential, spins: jax.Array) -> jax.Array:
    flipped = spins * (1 - 2 * jnp.eye(len(spins)))
    ratios = jnp.exp(jax.vmap(log_psi)(flipped) - log_psi(spins))
    return -spins @ jnp.roll(spins, 1) - FIELD * ratios.sum()


def energy_and_gradient(log_psi: nn.Sequential, samples: jax.Array, chunk_size: int | None) -> Any:
    def one_sample(spins: jax.Array) -> Any:
        energy = local_energy(log_psi, spins)
        mean = jaxcau.batch_mean(energy)
        score = jax.grad(nn.Sequential.call)(log_psi, spins)
        return mean, jaxcau.batch_mean(jax.tree.map(lambda s: 2 * (energy - mean) * s, score))

    return jaxcau.vmap_chunked(one_sample, out_axes=None, chunk_size=chunk_size)(samples)


def sweep(log_psi: nn.Sequential, spins: jax.Array, key: jax.Array) -> jax.Array:
    """Metropolis steps of one chain: as many proposed flips as there are spins."""

    def step(spins: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
        site_key, accept_key = jax.random.split(key)
        proposal = spins.at[jax.random.randint(site_key, (), 0, len(spins))].multiply(-1)
        chance = jnp.exp(2 * (log_psi(proposal) - log_psi(spins)))
        return jnp.where(jax.random.uniform(accept_key) < chance, proposal, spins), None

    return lax.scan(step, spins, jax.random.split(jaxcau.example_key(key, spins), len(spins)))[0]


def training_step(optimizer: optax.GradientTransformation, chunk_size: int) -> Callable[..., Any]:
    @jax.jit
    def step(log_psi: nn.Sequential, opt_state: Any, samples: jax.Array, key: jax.Array) -> Any:
        samples = jax.vmap(sweep, (None, 0, None))(log_psi, samples, key)
        energy, gradient = energy_and_gradient(log_psi, samples, chunk_size)
        updates, opt_state = optimizer.update(gradient, opt_state)
        return optax.apply_updates(log_psi, updates), opt_state, samples, energy

    return step


def exact_energy(num_spins: int) -> float:
    """From the free fermions of the Jordan-Wigner transformation."""
    momenta = (2 * np.arange(num_spins) + 1) * np.pi / num_spins
    return -float(np.sqrt(1 + FIELD**2 - 2 * FIELD * np.cos(momenta)).sum())


def main(
    steps: int = 300, num_spins: int = 12, num_samples: int = 4096, chunk_size: int = 256
) -> float:
    """Optimise, and return the mean energy of the last ten steps."""
    key, model_key, sample_key = jax.random.split(jax.random.key(0), 3)
    log_psi = build_log_psi(model_key, num_spins)
    samples = jax.random.rademacher(sample_key, (num_samples, num_spins), float)
    optimizer = optax.adam(optax.cosine_decay_schedule(2e-2, steps))
    step = training_step(optimizer, chunk_size)

    opt_state, energies = optimizer.init(log_psi), []
    progress = trange(steps, unit="step")
    for number in progress:
        step_key = jax.random.fold_in(key, number)
        log_psi, opt_state, samples, energy = step(log_psi, opt_state, samples, step_key)
        energies.append(float(energy))
        progress.set_postfix(energy=f"{energy:.4f}", refresh=False)
    result = float(np.mean(energies[-10:]))
    print(f"Energy: {result:.4f}. Exact: {exact_energy(num_spins):.4f}.")
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--num-spins", type=int, default=12)
    parser.add_argument("--num-samples", type=int, default=4096)
    parser.add_argument("--chunk-size", type=int, default=256)
    main(**vars(parser.parse_args()))
