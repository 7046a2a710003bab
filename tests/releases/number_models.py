"""Wrappers of Flax variables that hold Python numbers. Pickles name this module and its classes.

`python tests/releases/number_models.py FOLDER` stores them. Commit 4413876, which did not yet turn
such numbers into arrays, wrote the folder `python_numbers`.
"""

import pickle
import sys
from pathlib import Path

import jax.numpy as jnp
from flax import linen, nnx
from stored_models import checkpointer

from jaxcau.interop import FromLinen, FromNNX


class NNXAffine(nnx.Module):
    def __init__(self, weight):
        self.weight, self.gain, self.shift = nnx.Param(weight), nnx.Param(2.0), nnx.Variable(3)
        self.rngs = nnx.Rngs(int(weight[0]))

    def __call__(self, xs):
        return xs * self.weight[...] * self.gain.get_value() + self.shift.get_value()


class LinenAffine(linen.Module):
    def __call__(self, xs):
        params = self.variables["params"]
        return xs * params["weight"] * params["gain"] + params["shift"]


def build(weight):
    weight = jnp.full(2, weight, jnp.float32)
    variables = {"params": {"weight": weight, "gain": 2.0, "shift": 3}}
    return {"nnx": FromNNX(NNXAffine(weight)), "linen": FromLinen(LinenAffine(), variables)}


if __name__ == "__main__":
    from number_models import build as build_importable  # Pickles must not name __main__.

    folder, models = Path(sys.argv[1]).resolve(), build_importable(5.0)
    folder.mkdir()
    (folder / "models.pickle").write_bytes(pickle.dumps(models))
    with checkpointer() as saver:
        saver.save(folder / "checkpoint", models)
