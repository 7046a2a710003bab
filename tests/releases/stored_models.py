"""One small model of each sort that users store. Pickles name this module and its classes.

`python tests/releases/stored_models.py FOLDER` records the installed jaxcau as a release: for each
model a pickle, an Orbax checkpoint, its leaves and its output; and for the public names a pickle
and their signatures. Run it with the oldest supported JAX, whose files the newer ones can read.
"""

import inspect
import json
import pickle
import pkgutil
import sys
import types
import warnings
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax.extend.core import Primitive

import jaxcau
from jaxcau import interop, nn

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", ".*SingleDeviceSharding", DeprecationWarning, "orbax")
    import orbax.checkpoint

KEY = jax.random.key(0)
VECTORS = np.cos(np.arange(16, dtype=np.float32)).reshape(4, 4)
IMAGES = np.cos(np.arange(64, dtype=np.float32)).reshape(4, 4, 4)


class UserLayer(jaxcau.Layer):
    weight: jax.Array
    activation: object
    gain: float = 2.0
    mean: jax.Array = jaxcau.state(default=0.0)
    last: jax.Array = jaxcau.carry(default=0.0)
    label: str = jaxcau.static(default="user")

    def _call_and_update(self, x):
        y = self.gain * self.activation(x @ self.weight) + self.last - self.mean
        return y, self.replace(mean=jaxcau.batch_mean(y), last=y)


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, xs, train):
        return linen.BatchNorm(use_running_average=not train)(linen.Dense(2)(xs))


def call_layer(inputs):
    return lambda layer: jax.vmap(lambda x: layer.call(x, rng=KEY))(inputs)


def call_plain(inputs):
    return lambda layer: jax.vmap(layer.call)(inputs)


def chain():
    return nn.Sequential(nn.Linear(4, 2, key=KEY).freeze(), nn.BatchNorm(2).eval(), jax.nn.relu)


def pooling_functions():
    return nn.Linear(4, 2, key=KEY) >> jaxcau.batch_cumsum >> jaxcau.batch_logsumexp


def linen_layer():
    return interop.FromLinen(LinenModel(), LinenModel().init(KEY, VECTORS, True))


def nnx_layer():
    rngs = nnx.Rngs(0)
    return interop.FromNNX(nnx.Sequential(nnx.Linear(4, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs)))


def stack():
    objects = {"r": 1.0, "sort": "disc"}, nn.Linear(4, 2, key=KEY), {"r": 3.0, "sort": "disc"}
    return jaxcau.ObjectStack(*objects)


def call_stack(stack):
    return stack.vmap(lambda o: o["r"] if isinstance(o, dict) else o(VECTORS[0]).sum())()


# For each name: how to build the model, and how to call it.
MODELS = {
    "Linear": (lambda: nn.Linear(4, 2, key=KEY), call_plain(VECTORS)),
    "Conv": (lambda: nn.Conv(4, 2, (2,), stride=2, key=KEY), call_plain(IMAGES)),
    "ConvTranspose": (lambda: nn.ConvTranspose(4, 2, (2,), stride=2, key=KEY), call_plain(IMAGES)),
    "Embedding": (lambda: nn.Embedding(4, 2, key=KEY), call_plain(np.arange(4))),
    "MaxPool": (lambda: nn.MaxPool((2,)), call_plain(IMAGES)),
    "AvgPool": (lambda: nn.AvgPool((2,), stride=1), call_plain(IMAGES)),
    "SumPool": (lambda: nn.SumPool((2,), stride=1), call_plain(IMAGES)),
    "GlobalAvgPool": (nn.GlobalAvgPool, call_plain(IMAGES)),
    "BatchNorm": (lambda: nn.BatchNorm(4, momentum=0.5).eval(), call_plain(VECTORS)),
    "RunningNorm": (lambda: nn.RunningNorm(4, clip=5.0), call_plain(VECTORS)),
    "LayerNorm": (lambda: nn.LayerNorm(4), call_plain(VECTORS)),
    "GroupNorm": (lambda: nn.GroupNorm(4, groups=2), call_plain(IMAGES)),
    "SpectralNorm": (
        lambda: nn.SpectralNorm(nn.Linear(4, 2, key=KEY), key=KEY),
        call_plain(VECTORS),
    ),
    "Dropout": (lambda: nn.Dropout(0.5), call_layer(VECTORS)),
    "GRUCell": (lambda: nn.GRUCell(4, 2, key=KEY), call_plain(VECTORS)),
    "LSTMCell": (lambda: nn.LSTMCell(4, 2, key=KEY), call_plain(VECTORS)),
    "MultiHeadAttention": (
        lambda: nn.MultiHeadAttention(4, 2, key=KEY, causal=True, cache_size=4),
        call_plain(IMAGES),
    ),
    "VectorQuantizer": (lambda: nn.VectorQuantizer(3, 4, key=KEY), call_plain(VECTORS)),
    "Sequential": (chain, call_plain(VECTORS)),
    "PoolingFunctions": (pooling_functions, call_plain(VECTORS)),
    "UserLayer": (lambda: UserLayer(jnp.ones(4), jnp.tanh), call_plain(VECTORS)),
    "FromEquinox": (
        lambda: interop.FromEquinox(eqx.nn.MLP(4, 2, 3, 1, final_activation=jnp.tanh, key=KEY)),
        call_plain(VECTORS),
    ),
    "FromLinen": (linen_layer, call_plain(VECTORS)),
    "FromNNX": (nnx_layer, call_plain(VECTORS)),
    "ToEquinox": (
        lambda: interop.ToEquinox(nn.Sequential(nn.Linear(4, 2, key=KEY), jnp.tanh)),
        lambda module: jax.vmap(module)(VECTORS),
    ),
    "ToNNX": (lambda: interop.ToNNX(chain()), lambda module: module(VECTORS)),
    "ObjectStack": (stack, call_stack),
}


def trained(model):
    """The model with values that a new one does not have, so that a lost leaf shows."""
    return jax.tree.map(lambda x: x + 0.25 if jnp.result_type(x) == jnp.float32 else x, model)


def leaves_of(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path): np.asarray(leaf).tolist() for path, leaf in leaves}


def outputs_of(name, model):
    return [np.asarray(y).tolist() for y in jax.tree.leaves(MODELS[name][1](model))]


def checkpointer():
    return orbax.checkpoint.StandardCheckpointer()


def parameters_of(name):
    """`[name, kind, default]` for each parameter of a public name, or None if it takes none."""
    value = pkgutil.resolve_name(name)
    if not callable(value) or (isinstance(value, type) and issubclass(value, BaseException)):
        return None
    is_class = isinstance(value, type)
    signature = inspect.signature(value.__init__ if is_class else value)
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in list(signature.parameters.values())[is_class:]
    ]


def public_names():
    for module in "jaxcau", "jaxcau.extend", "jaxcau.interop", "jaxcau.nn", "jaxcau.testing":
        for name in pkgutil.resolve_name(module).__all__:
            yield f"{module}:{name}"
            value = pkgutil.resolve_name(f"{module}:{name}")
            owners = value.__mro__ if isinstance(value, type) else ()
            is_own = lambda owner: (
                owner.__module__.startswith("jaxcau")
                and (
                    owner is not jaxcau.Layer or value is owner  # noqa: B023
                )
            )
            members = {member for owner in filter(is_own, owners) for member in vars(owner)}
            yield from (f"{module}:{name}.{m}" for m in sorted(members) if not m.startswith("_"))


def public_objects():
    """Each exported function, class and label. A pickle has only the module and name of these."""
    names = (name for name in public_names() if "." not in name.partition(":")[2])
    objects = {name: pkgutil.resolve_name(name) for name in names}
    return {
        name: x for name, x in objects.items() if not isinstance(x, Primitive | types.ModuleType)
    }


def write_json(path, entries):
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record(folder):
    (folder / "pickles").mkdir(parents=True)
    models = {name: trained(build()) for name, (build, _) in MODELS.items()}
    for name, model in models.items():
        (folder / "pickles" / f"{name}.pickle").write_bytes(pickle.dumps(model))
    with checkpointer() as saver:
        saver.save(folder / "checkpoint", models)
    (folder / "checkpoint" / "commit_success.txt").write_text("")  # It holds an absolute path.
    (folder / "names.pickle").write_bytes(pickle.dumps(public_objects()))
    write_json(folder / "leaves.json", {name: leaves_of(m) for name, m in models.items()})
    write_json(folder / "outputs.json", {name: outputs_of(name, m) for name, m in models.items()})
    write_json(folder / "signatures.json", {name: parameters_of(name) for name in public_names()})


if __name__ == "__main__":
    import stored_models  # So that pickles name this module, and not __main__.

    stored_models.record(Path(sys.argv[1]).resolve())
