"""How much memory a device has, and how much of it a call takes before it computes anything."""

import collections
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxcau.aliases import PyTree
from jaxcau.interpreters.fit.reports.refusing import NoPlanFitsError
from jaxcau.interpreters.fit.reports.wording import show_bytes
from jaxcau.interpreters.graph.nodes import size_in_bytes
from jaxcau.jaxprs.compat import Jaxpr
from jaxcau.jaxprs.surroundings import Device, default_device, device_among, is_present
from jaxcau.jaxprs.tracing import Aval, all_equations, inner_jaxprs

_ARRAYS = jax.Array, jax.Ref, jax.ShapeDtypeStruct, np.ndarray
_SHARE_OF_AN_ACCELERATOR, _SHARE_OF_THE_HOST = 0.9, 0.5
# JAX's default for XLA_PYTHON_CLIENT_MEM_FRACTION.
_SHARE_OF_THE_ALLOCATOR = 0.75


def default_memory(device: Device) -> int:
    """It does not depend on what is free now, so every run and every process plans alike."""
    if device.platform == "cpu":
        return int(_SHARE_OF_THE_HOST * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    if is_present(device):
        size = (device.memory_stats() or {}).get("bytes_limit")
    else:  # It is only described.
        size = _SHARE_OF_THE_ALLOCATOR * getattr(device, "device_memory_bytes_limit", 0)
    if not size:
        raise ValueError(f'{device} does not tell its size. Pass it, as in memory="20GB".')
    return int(_SHARE_OF_AN_ACCELERATOR * size)


def placed_arguments(
    traced: jax.stages.Traced, arguments: PyTree, options: Mapping[str, Any]
) -> list[jax.ShapeDtypeStruct]:
    """The arguments that are not static, each with its sharding if it has one.

    `arguments` are `(args, kwargs)`, and `options` are those of `jax.jit`.
    """
    infos = jax.tree.leaves(traced.args_info)
    asked: list[Any] = [None] * len(infos)
    if (given := options.get("in_shardings")) is not None:  # JAX then takes no keywords.
        prefix = tuple(given) if isinstance(given, list) else given
        full = jax.tree.broadcast(prefix, traced.args_info[0], lambda x: x is None)
        asked = jax.tree.structure(traced.args_info[0]).flatten_up_to(full)
    # A static argument is hashable, so it holds no array. Numbers have no sharding to look for.
    arrays = (x for x in jax.tree.leaves(arguments) if isinstance(x, _ARRAYS) and x.shape)
    placed = []
    for info, sharding in zip(infos, asked, strict=True):
        own = getattr(next(arrays, None), "sharding", None) if info.shape else None
        sharding = own if sharding is None else getattr(sharding, "sharding", sharding)
        if isinstance(sharding, jax.P):
            sharding = jax.NamedSharding(jax.sharding.get_mesh(), sharding)
        placed.append(jax.ShapeDtypeStruct(info.shape, info.dtype, sharding=sharding))
    return placed


def device_of(placed: Sequence[jax.ShapeDtypeStruct], options: Mapping[str, Any]) -> Device:
    """One of the devices that the call will run on, and a local one if there is any."""
    shardings = [x.sharding for x in placed] + jax.tree.leaves(options.get("out_shardings"))
    backend = options.get("backend")
    named = jax.local_devices(backend=backend)[0] if backend else None
    return options.get("device") or device_among(shardings) or named or default_device()


def bytes_passed(traced: jax.stages.Traced, placed: Sequence[jax.ShapeDtypeStruct]) -> int:
    """The least that the arguments and the results take on one device.

    A result takes the place of a donated argument of its size. Where the compiler picks the
    sharding of a result, it may spread it over all the devices.
    """
    infos = jax.tree.leaves(traced.args_info)
    given = (jax.core.ShapedArray(x.shape, x.dtype) for x in infos if x.donated)
    donated = collections.Counter(map(size_in_bytes, given))
    results = []
    for aval in traced.jaxpr.out_avals:
        donated[size_in_bytes(aval)] -= 1
        results += [aval] * (donated[size_in_bytes(aval)] < 0)
    shapes = (x.sharding.shard_shape(x.shape) if x.sharding else x.shape for x in placed)
    sizes = (math.prod(shape) * x.dtype.itemsize for shape, x in zip(shapes, placed, strict=True))
    count = max((x.sharding.num_devices for x in placed if x.sharding), default=1)
    return sum(sizes) + least_bytes_of(results, count)


def least_bytes_of(avals: Iterable[Aval], devices: int = 1) -> int:
    """On one device, if each array is spread over all of its mesh, or over so many `devices`."""
    arrays = (aval for aval in avals if isinstance(aval, jax.core.ShapedArray))
    around = max(jax.sharding.get_abstract_mesh().size, devices)
    return sum(x.size * x.dtype.itemsize // max(x.sharding.mesh.size, around) for x in arrays)


def bytes_of_constants(jaxpr: Jaxpr) -> int:
    """The arrays that it closes over, at any depth. They are a part of the executable."""
    bodies = [jaxpr, *(inner for eqn in all_equations(jaxpr) for inner in inner_jaxprs(eqn))]
    constants = {id(x): x for body in bodies for x in getattr(body, "consts", ())}
    return sum(getattr(x, "nbytes", 0) for x in constants.values())


def check_room(memory: int, held: int) -> None:
    if held >= memory:
        raise NoPlanFitsError(
            f"The arguments, results and constants alone take {show_bytes(held)} on a device, but "
            f"memory is {show_bytes(memory)}. Donate the arguments that the results replace "
            "(donate_argnums), spread the large ones over more devices, or leave the data on the "
            "host with jaxcau.streamed."
        )
