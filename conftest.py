"""Set-up for the tests and the docstring examples."""

import gc

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
# The tests compile thousands of tiny programs and run each once.
jax.config.update("jax_disable_most_optimizations", True)
# Tracing makes many objects and little garbage.
gc.set_threshold(50_000)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Each compiled program holds memory mappings, of which a process may have only so many."""
    yield
    jax.clear_caches()
