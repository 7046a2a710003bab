"""Set-up for the tests and the docstring examples."""

import gc
import os
import zlib

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
# The tests compile thousands of tiny programs and run each once. So do the processes they start.
jax.config.update("jax_disable_most_optimizations", True)
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
if jax.__version__ == "0.10.2":  # XLA aborts on a flag that it no longer knows.
    flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", flags)
# Tracing makes many objects and little garbage.
gc.set_threshold(50_000)


def pytest_addoption(parser):
    parser.addoption(
        "--sample",
        type=int,
        default=1,
        help="run one test in this many, and all those of the primitives and their rules",
    )


def pytest_collection_modifyitems(config, items):
    def is_sampled(item):
        is_near_jax = item.nodeid.startswith(
            ("tests/jaxprs", "tests/layers", "tests/interpreters/ways")
        )
        return is_near_jax or zlib.crc32(item.nodeid.encode()) % config.getoption("sample") == 0

    items[:] = filter(is_sampled, items)


def pytest_collection_finish():
    gc.freeze()  # The libraries and the tests stay, so no collection need go through them.


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Each compiled program holds memory mappings, of which a process may have only so many."""
    yield
    jax.clear_caches()
