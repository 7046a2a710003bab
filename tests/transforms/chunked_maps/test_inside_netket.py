"""NetKet's variational Monte Carlo runs with jaxcau's chunked maps in place of its own."""

import subprocess
import sys

import numpy as np
import pytest

import jaxcau

# NetKet changes the configuration of JAX for the whole process.
PROGRAM = """
import os, sys
os.environ["NETKET_ENABLE_X64"] = "1"
import jax, netket as nk, optax
import jaxcau

jax.config.update("jax_disable_most_optimizations", True)
calls = set()

def counted(name):
    def swap(*args, **kwargs):
        calls.add(name)
        return getattr(jaxcau, name)(*args, **kwargs)
    return swap

def energies(chunk_size):
    graph = nk.graph.Chain(4)
    space = nk.hilbert.Spin(0.5, 4)
    sampler = nk.sampler.MetropolisLocal(space, n_chains=16)
    model = nk.models.RBM(alpha=1, param_dtype=float)
    state = nk.vqs.MCState(sampler, model, n_samples=64, seed=0, sampler_seed=1)
    state.chunk_size = chunk_size
    operator = nk.operator.IsingJax(space, graph, h=1.0)
    metric = nk.optimizer.SR(nk.optimizer.qgt.QGTJacobianDense, diag_shift=0.1)
    sgd = optax.sgd(0.05)
    driver = nk.driver.VMC(operator, sgd, variational_state=state, preconditioner=metric)
    log = nk.logging.RuntimeLog()
    driver.run(3, out=log, show_progress=False)
    return [float(energy.real) for energy in log.data["Energy"]["Mean"]]

print(*energies(None))
for name in "apply_chunked", "vmap_chunked":
    theirs, ours = getattr(nk.jax, name), counted(name)
    for module in [own for key, own in sys.modules.items() if key.startswith("netket")]:
        if vars(module).get(name) is theirs:
            setattr(module, name, ours)
jax.clear_caches()
print(*energies(16))
print(*sorted(calls))
"""


@pytest.mark.slow
def test_a_run_gives_netkets_energies():
    theirs, ours, calls = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], text=True
    ).splitlines()[-3:]
    assert calls == "apply_chunked vmap_chunked"
    np.testing.assert_allclose(np.float64(ours.split()), np.float64(theirs.split()), rtol=1e-9)
    assert len(set(theirs.split())) == 3


@pytest.mark.parametrize("transform", [jaxcau.apply_chunked, jaxcau.vmap_chunked])
def test_bad_positions_are_named(transform):
    with pytest.raises(TypeError, match="pvary_argnums must be"):
        transform(np.sin, chunk_size=2, pvary_argnums=0)
