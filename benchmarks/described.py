"""Eight H100s that are described to the compiler, and are not there. Nothing can run on them."""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

GIB = 2**30


@functools.cache
def h100s() -> list[Any]:
    text = Path(__file__).with_name("h100.txtpb").read_text()
    return topologies.get_topology_desc(
        "h100", "cuda", target_config=text, topology="1x1x8"
    ).devices


def mesh_of_eight(axis_type: Any = jax.sharding.AxisType.Auto) -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.array(h100s()), "data", axis_types=(axis_type,))


def placed(shapes: Any, sharding: Any = None) -> Any:
    """By default on one of them."""
    sharding = sharding or jax.sharding.make_single_device_sharding(h100s()[0])
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)


def total_bytes(compiled: Any) -> int:
    """On each device: the arguments, the results and the temporaries, less what is donated."""
    own = compiled.memory_analysis()
    passed = own.argument_size_in_bytes + own.output_size_in_bytes - own.alias_size_in_bytes
    return passed + own.temp_size_in_bytes
