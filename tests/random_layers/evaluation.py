"""What the product and the reference share: the arithmetic, and JAX's own derivatives.

Every leaf adds a bounded, smooth term to its input, so programs stay well conditioned. The term
is not linear in what was pooled, so that no derivative cancels.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .programs import DERIVATIVES, LEAVES, RULES

FEATURES = 2
MOST_TOKENS = 3
SEGMENTS = 3
EPS, MOMENTUM = 0.5, 0.75


class Inputs(NamedTuple):
    w: dict
    """Like `state` and `carry`, an array for each leaf that has one, by its path."""
    state: dict
    carry: dict
    x: Any
    mask: Any
    key: Any
    zero: Any
    """Traced, for predicates and trip counts."""

    def after(self, outputs):
        return self._replace(x=outputs.y, state=outputs.state, carry=outputs.carry)

    def unchanged(self, y):
        return Outputs(y, self.state, self.carry)

    def of(self, node):
        """Only what `node` uses."""
        nodes = list(node.walk())
        below = lambda field: {k: v for k, v in field.items() if k.startswith(node.path)}
        return Inputs(
            below(self.w),
            below(self.state),
            below(self.carry),
            self.x,
            self.mask if any(n.flag("mask") for n in nodes) else None,
            self.key if any(n.draws for n in nodes) else None,
            self.zero if any(n.kind in ("cond", "while") for n in nodes) else None,
        )


class Outputs(NamedTuple):
    y: Any
    state: dict
    carry: dict


def make_inputs(options, root):
    rng = np.random.default_rng(options.seed)
    dtype = np.float64 if options.x64 else np.float32
    uniform = lambda *shape: rng.uniform(-1, 1, (*shape, FEATURES)).astype(dtype)
    leaves = [node for node in root.walk() if node.kind in LEAVES]
    shape = [node.size for node in root.walk() if node.splits_input]
    key = rng.integers(2**32, size=2, dtype=np.uint32)
    return Inputs(
        w={n.path: 1 + uniform(*n.leading_shape("w")) / 2 for n in leaves},
        state={n.path: uniform(*n.leading_shape("state")) for n in leaves if n.has_state},
        carry={n.path: uniform(*n.leading_shape("carry")) for n in leaves if n.has_carry},
        x=uniform(*shape),
        mask=uniform(*shape) > -0.3,
        key=key if options.legacy_key else jax.random.wrap_key_data(key),
        zero=np.int32(0),
    ).of(root)


def pattern(like):
    """Unequal constants, so that two entries cannot trade places unnoticed."""
    values = 0.6 + 0.4 * np.cos(1.0 + 2.0 * np.arange(like.size))
    return jnp.asarray(values.reshape(like.shape).astype(like.dtype))


def digest(tree):
    """A scalar that depends on every entry of `tree`."""
    return sum(jnp.sum(lax.sin(leaf) * pattern(leaf)) for leaf in jax.tree.leaves(tree))


def average_rows(rows):
    weights = np.arange(1, len(rows) + 1).reshape(-1, *[1] * (rows.ndim - 1))
    return jnp.sum(rows * (weights / weights.sum()).astype(rows.dtype), 0)


def mix(x, term):
    return x + lax.sin(x + term)


def decay(state):
    """A layer changes all its state. What it left alone would keep its gradient."""
    return jax.tree.map(lambda leaf: leaf * 0.9, state)


def noise(key, dtype):
    """A number in [0, 1) for each key, far cheaper to compile than a random draw."""
    data = key if key.dtype == np.uint32 else jax.random.key_data(key)
    return lax.rem(data[..., :1], np.uint32(1024)).astype(dtype) / 1024


def bend(rule, cotangent):
    """Far from linear at the size of these programs' cotangents, and of their sums."""
    if rule == "clip":
        return jnp.clip(cotangent, -0.1, 0.15)
    return lax.tanh(4 * cotangent) / 2 if rule == "tanh" else cotangent


def with_rule(rule, x):
    """`x`, with a derivative that is not the true one. The rules do not call their function."""
    if rule == "jvp":
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda xs, dxs: (xs[0], (0.5 + lax.cos(2 * xs[0])) * dxs[0]))
    else:
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, cotangent: (bend(rule, cotangent),))
    return identity(x) if rule else x


def segment_id(node, x):
    """From -1 to `SEGMENTS`, so some are outside the table at either end."""
    if node.options.one_segment:
        return np.int32(1)
    return jnp.round(1 + 1.7 * lax.sin(5 * lax.stop_gradient(x[1]))).astype(np.int32)


def whole_function(name, xs, w=0.7):
    """`(per-example, shared)` results. Each depends on the order of the examples."""
    if name == "cumsum":
        return jnp.tril(jnp.ones((len(xs), len(xs)), xs.dtype)) @ lax.sin(xs * w) / 2, None
    if name == "contrast":
        return lax.sin(xs @ (xs[::-1] * w).T / 4) @ xs / len(xs), None
    return xs[::-1] * w, average_rows(lax.sin(xs * w))


def batched_hook(w, state, carry, xs, keys):
    term, shared = whole_function("shared", xs if carry is None else xs + carry, w)
    term = term + state if keys is None else term + state + noise(keys, xs.dtype)
    return mix(xs, term), state / 2 + shared, None if carry is None else lax.sin(term)


def plain_hook(w, state, carry, x, key):
    """Unlike `batched_hook` on a batch of one, so it shows which of the two ran."""
    term = x * w if key is None else x * w + noise(key, x.dtype)
    return mix(x, term - state), state / 3 + x, None if carry is None else carry + term


def object_kinds(node):
    """For each object, its kind's number, which is one less than its number of tokens."""
    kinds = node.options.kinds
    return ["abc".index(kinds[i % len(kinds)]) for i in range(node.size)]


def make_tokens(x, count):
    return lax.sin(jnp.sum(x) * np.arange(1, count + 1, dtype=x.dtype) / 2)


class Evaluator:
    """Runs nodes, by a method for each kind. Subclasses add pooling, layers, loops and maps."""

    def run(self, node, inputs):
        outputs = getattr(self, f"run_{node.kind}")(node, inputs.of(node))
        return Outputs(outputs.y, inputs.state | outputs.state, inputs.carry | outputs.carry)

    def inner(self, node, inputs):
        return self.run(node.children[0], inputs)

    def vary(self, node, tree):
        """Give each device its own copy of `tree`."""
        return tree

    def results(self, options, root, inputs):
        """The program's outputs, and its derivatives with respect to all that is inexact."""

        def function(primals):
            outputs = self.run(root, inputs._replace(**primals))
            return outputs._asdict(), outputs._asdict()

        for kind in reversed(DERIVATIVES[options.derivative]):
            function = _differentiate(function, kind)
        primals = {name: getattr(inputs, name) for name in ("w", "state", "carry", "x")}
        return function(primals)[1]

    # Leaves

    def run_affine(self, node, inputs):
        return inputs.unchanged(mix(inputs.x, inputs.x[::-1] * inputs.w[node.path]))

    def run_cell(self, node, inputs):
        hidden = lax.sin(inputs.carry[node.path] * inputs.w[node.path] + inputs.x)
        return Outputs(mix(inputs.x, hidden), {}, {node.path: hidden})

    def run_rule(self, node, inputs):
        x, w, rule = inputs.x, inputs.w[node.path], node.options.rule
        term = x * with_rule(rule, w) if node.options.on_weight else with_rule(rule, x * w)
        return inputs.unchanged(mix(x, term))

    def run_unpooled_state(self, node, inputs):
        return Outputs(inputs.x, {node.path: inputs.state[node.path] + inputs.x}, {})

    def run_noise(self, node, inputs):
        x, key = inputs.x, inputs.key
        if node.options.example_key:
            key = self.example_key(node, key, x)
        return inputs.unchanged(mix(x, 3 * noise(key, x.dtype) * inputs.w[node.path]))

    def run_pool(self, node, inputs):
        x, w, options = inputs.x, inputs.w[node.path], node.options
        value, where = _value_to_pool(options.value, x, w), self.where(node, inputs)
        if where is not None and options.value != "integer":
            # Added, not selected, so that a NaN in the padding's gradient would reach x.
            padding = jnp.where(where, 0, np.nan)
            value = jax.tree.map(lambda leaf: leaf + padding.astype(leaf.dtype), value)
        ids = segment_id(node, x) if options.fn == "segment_sum" else None
        pooled = jax.tree.leaves(self.pool(node, value, where, ids))
        term = sum(_as_real(part, x.dtype) / (2 + i) for i, part in enumerate(pooled))
        if options.fn in ("top_k", "segment_sum"):
            term = average_rows(term)
        term = with_rule(options.rule, term)
        if not node.has_state:
            return inputs.unchanged(mix(x, term * w))
        state = inputs.state[node.path]
        return Outputs(mix(x, term * w + state), {node.path: state / 2 + term}, {})

    def where(self, node, inputs):
        if node.options.mask is None:
            return None
        return inputs.mask[0] if node.options.mask == "rows" else inputs.mask

    def run_whole(self, node, inputs):
        operands = [inputs.w[node.path]] if node.options.operand else []
        own, shared = self.whole(node, inputs.x, *operands)
        term = own if shared is None else own + shared
        return inputs.unchanged(mix(inputs.x, term * inputs.w[node.path]))

    def run_batch_norm(self, node, inputs):
        x, state, where = inputs.x, inputs.state[node.path], self.where(node, inputs)
        y, mean, var = self.batch_norm(node, x, where, inputs.w[node.path], state, 1 + state**2)
        y = y if where is None else jnp.where(where, y, 0)
        return Outputs(mix(x, y), {node.path: mean + var / 4}, {})

    def run_collective(self, node, inputs):
        value = lax.sin(inputs.x * inputs.w[node.path])
        (axis,) = node.meeting_axes
        return inputs.unchanged(mix(inputs.x, self.collective(node, axis, value) / 2))

    # Pairs

    def run_chain(self, node, inputs):
        first, second = node.children
        return self.run(second, inputs.after(self.run(first, inputs)))

    def run_product(self, node, inputs):
        first = self.run(node.children[0], inputs)
        second = self.run(node.children[1], inputs.after(first)._replace(x=inputs.x))
        return second._replace(y=first.y * lax.cos(second.y / 2))

    # Derivatives, which are added to the output. Under a map they are each example's share.

    def _differentiable(self, node, inputs):
        def function(x, w, carry):
            y, state, carry = self.inner(node, inputs._replace(x=x, w=w, carry=carry))
            return (y, carry), Outputs(y, state, carry)

        return function, (inputs.x, self.vary(node, inputs.w), inputs.carry)

    def run_grad(self, node, inputs):
        function, primals = self._differentiable(node, inputs)

        def loss(primals):
            result, outputs = function(*primals)
            return digest(result), outputs

        return _add_derivative(*jax.grad(loss, has_aux=True)(primals))

    def run_vjp(self, node, inputs):
        function, primals = self._differentiable(node, inputs)
        result, pull_back, outputs = jax.vjp(function, *primals, has_aux=True)
        # Constant, so no axis is mapped in the cotangents.
        return _add_derivative(pull_back(self.vary(node, jax.tree.map(pattern, result))), outputs)

    def run_jvp(self, node, inputs):
        function, primals = self._differentiable(node, inputs)
        _, tangents, outputs = jax.jvp(
            function, primals, jax.tree.map(lax.cos, primals), has_aux=True
        )
        return _add_derivative(tangents, outputs)

    def run_linearize(self, node, inputs):
        function, primals = self._differentiable(node, inputs)
        _, push_forward, outputs = jax.linearize(function, *primals, has_aux=True)
        tangents = push_forward(*self.vary(node, jax.tree.map(pattern, primals)))
        return _add_derivative(tangents, outputs)

    def _jacobian(self, transform, node, inputs):
        def function(shift):
            outputs = self.inner(node, inputs._replace(x=inputs.x * (1 + shift)))
            return lax.sin(outputs.y).reshape(-1, FEATURES).sum(0), outputs

        shift = self.vary(node, jnp.zeros(FEATURES, inputs.x.dtype))
        jacobian, outputs = transform(function, has_aux=True)(shift)
        return _add_derivative((average_rows(jacobian),), outputs)

    def run_jacfwd(self, node, inputs):
        return self._jacobian(jax.jacfwd, node, inputs)

    def run_jacrev(self, node, inputs):
        return self._jacobian(jax.jacrev, node, inputs)

    def rule_gain(self, node):
        """A custom rule multiplies the derivative by this, which shows that it was used.

        JAX itself may drop a rule under a second derivative, so there the rule is the true one.
        """
        return 1.5 if len(node.derivatives) == 1 and not node.is_under(*RULES) else 1.0

    # Maps

    def run_map(self, node, inputs):
        """Give the inputs the map's axis, call `self.map`, and take the axis from the outputs."""
        members, shared_x = node.flag("members"), node.flag("shared_x")
        x, mask, key = inputs.x, inputs.mask, inputs.key
        if not (node.splits_input or shared_x):
            steps = np.arange(node.size)[:, None]
            x = lax.sin(x + steps.astype(x.dtype))
            mask = None if mask is None else mask ^ (steps % 3 == 1)
        if node.flag("keys") and key is not None:
            key = jax.random.split(key, node.size)
        flags = Inputs(members, members, True, not shared_x, not shared_x, node.flag("keys"), False)
        is_mapped = Inputs(*map(bool, flags))
        y, state, carry = self.map(node, inputs._replace(x=x, mask=mask, key=key), is_mapped)
        if not members:
            state = {
                path: new if new.shape == inputs.state[path].shape else average_rows(new)
                for path, new in state.items()
            }
        return Outputs(y if node.splits_input else average_rows(y), state, carry)

    run_shard_map = run_map


def _differentiate(function, kind):
    """`function` returns what to differentiate, and all the results so far. So does the answer."""

    def gradient(primals):
        def loss(primals):
            latest, results = function(primals)
            return digest(latest), results

        gradients, results = jax.grad(loss, has_aux=True)(primals)
        return gradients, results | {f"grad {len(results)}": gradients}

    def tangent(primals):
        directions = jax.tree.map(pattern, primals)
        _, tangents, results = jax.jvp(function, (primals,), (directions,), has_aux=True)
        return tangents, results | {f"jvp {len(results)}": tangents}

    return gradient if kind == "grad" else tangent


def _add_derivative(derivative, outputs):
    first, *rest = derivative
    total = sum(jnp.sum(leaf * pattern(leaf)) for leaf in jax.tree.leaves(rest))
    return outputs._replace(y=outputs.y + lax.sin((first + total / outputs.y.size) / 4))


def _value_to_pool(kind, x, w):
    if kind == "parameter":
        return lax.sin(w)
    value = lax.sin(x * w)
    if kind == "complex":
        return lax.complex(value, lax.cos(x))
    if kind == "tree":
        return {"a": value, "b": (lax.cos(x),)}
    if kind == "integer":
        return jnp.round(3 * value).astype(np.int32)
    if kind == "ties":
        return jnp.round(lax.stop_gradient(value)) + (value - lax.stop_gradient(value))
    return value if kind == "real" else value.astype(kind)


def _as_real(part, dtype):
    if jnp.iscomplexobj(part):
        return (part.real + part.imag / 2).astype(dtype)
    # The extreme of no values is infinite, or the integer's limit.
    part = part.astype(dtype)
    return jnp.where(jnp.abs(part) < 1e6, part, 0.25)
