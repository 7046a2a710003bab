"""A program as a user of jaxcau would write it."""

import contextlib
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType

import jaxcau

from . import evaluation
from .evaluation import EPS, FEATURES, MOMENTUM, SEGMENTS, Evaluator, Inputs, Outputs, mix
from .programs import STEPS, Node

POLICIES = {
    None: None,
    "everything": jax.checkpoint_policies.everything_saveable,
    "dots": jax.checkpoint_policies.dots_saveable,
}


class Block(jaxcau.Layer):
    w: dict
    state: dict = jaxcau.state()
    carry: dict = jaxcau.carry()
    node: Node = jaxcau.static()

    def _call_and_update(self, x, mask, zero, *, rng):
        inputs = Inputs(self.w, self.state, self.carry, x, mask, rng, zero)
        y, state, carry = Product().inner(self.node, inputs)
        return y, self.replace(state=evaluation.decay(state), carry=carry)


class BatchedHook(jaxcau.Layer):
    w: jax.Array
    state: jax.Array = jaxcau.state()
    carry: jax.Array | None = jaxcau.carry()

    def _call_and_update_batched(self, xs, *, rng):
        rows = replicated((self.carry, xs, rng))
        ys, state, carry = evaluation.batched_hook(self.w, self.state, *rows)
        return ys, self.replace(state=state, carry=carry)


class BothHooks(BatchedHook):
    def _call_and_update(self, x, *, rng):
        y, state, carry = evaluation.plain_hook(self.w, self.state, self.carry, x, rng)
        return y, self.replace(state=state, carry=carry)


class PoolTokens(jaxcau.Layer):
    fn: str

    def _call_and_update(self, tokens):
        if self.fn == "moments":
            return sum(jaxcau.batch_moments(tokens, 0)), self
        if self.fn == "index":
            return jnp.sum(tokens * jax.vmap(jaxcau.batch_index)(tokens).astype(tokens.dtype)), self
        return jax.vmap(getattr(jaxcau, f"batch_{self.fn}"), out_axes=None)(tokens), self


def replicated(tree):
    """JAX cannot reverse or contract an axis that is explicitly sharded."""
    is_sharded = lambda x: any(jax.typeof(x).sharding.spec)
    return jax.tree.map(lambda x: jax.reshard(x, jax.P()) if is_sharded(x) else x, tree)


def mesh_axes(node):
    return ("rows", "columns")[: len(node.options.mesh)]


def make_mesh(node):
    shape = node.options.mesh
    axis_type = AxisType.Explicit if node.flag("shards") == "explicit" else AxisType.Auto
    devices = np.array(jax.devices()[: math.prod(shape)]).reshape(shape)
    return jax.sharding.Mesh(devices, mesh_axes(node), axis_types=(axis_type,) * len(shape))


def mesh_context(root):
    for node in root.walk():
        if node.has_mesh:
            return jax.set_mesh(make_mesh(node))
    return contextlib.nullcontext()


def enclosing_shard_map(node):
    return next((above for above in node.above if above.kind == "shard_map"), None)


def device_names(node):
    return mesh_axes(enclosing_shard_map(node)) if node.devices else None


def vary(tree, names):
    def vary_leaf(x):
        missing = tuple(
            name for name in names if name not in jax.typeof(x).manual_axis_type.varying
        )
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(vary_leaf, tree)


class Product(Evaluator):
    def vary(self, node, tree):
        mapped = enclosing_shard_map(node)
        return vary(tree, mesh_axes(mapped)) if mapped and mapped.options.check_vma else tree

    # Pooling

    def pool(self, node, value, where, ids):
        fn, names = node.options.fn, device_names(node)
        if fn in ("size", "index"):
            return getattr(jaxcau, f"batch_{fn}")(value, axis_name=names)
        if fn == "moments_of_all":
            return jaxcau.batch_moments(value, None, where=where, axis_name=names)
        args = {"top_k": (node.options.k,), "segment_sum": (ids, SEGMENTS)}.get(fn, ())
        return getattr(jaxcau, f"batch_{fn}")(value, *args, where=where, axis_name=names)

    def example_key(self, node, key, x):
        return jaxcau.example_key(key, x, axis_name=device_names(node))

    def whole(self, node, x, *operands):
        fn = node.options.fn
        function = lambda xs, *shared: evaluation.whole_function(fn, replicated(xs), *shared)
        return jaxcau.whole_batch(function, (0, *[None] * len(operands)), (0, None))(x, *operands)

    def batch_norm(self, node, x, where, scale, mean, var):
        layer = jaxcau.nn.BatchNorm(
            FEATURES, momentum=MOMENTUM, eps=EPS, axis_name=device_names(node)
        ).replace(scale=scale, bias=scale / 2, mean=mean, var=var)
        y, layer = (layer.eval() if node.options.eval else layer).call_and_update(x, mask=where)
        return y, layer.mean, layer.var

    def collective(self, node, axis, value):
        fn, name, size = node.options.fn, axis.name, axis.size
        if fn == "axis_index":
            return lax.axis_index(name).astype(value.dtype)
        if fn == "all_gather":
            return evaluation.average_rows(replicated(lax.all_gather(value, name)))
        if fn == "ppermute":
            return lax.ppermute(value, name, [(i, (i + 1) % size) for i in range(size)])
        if fn == "psum_scatter":
            parts = value * np.arange(1, size + 1, dtype=value.dtype)[:, None] / size
            return lax.psum_scatter(parts, name)
        return getattr(lax, fn)(lax.stop_gradient(value) if fn == "pmax" else value, name)

    def run_pool_in_rule(self, node, inputs):
        gain = functools.partial(jaxcau.batch_mean, axis_name=device_names(node))
        if node.options.mode == "jvp":
            identity = jax.custom_jvp(lambda x: x)
            identity.defjvp(lambda xs, dxs: (xs[0], gain(xs[0]) * dxs[0]))
        else:
            identity = jax.custom_vjp(lambda x: x)
            identity.defvjp(lambda x: (x, x), lambda x, cotangent: (gain(x) * cotangent,))
        return inputs.unchanged(mix(inputs.x, identity(lax.sin(inputs.x * inputs.w[node.path]))))

    # Layers

    def run_layer(self, node, inputs):
        layer = Block(inputs.w, inputs.state, inputs.carry, node)
        y, layer = layer.call_and_update(inputs.x, inputs.mask, inputs.zero, rng=inputs.key)
        return Outputs(y, layer.state, layer.carry)

    def run_hook(self, node, inputs):
        path, kind = node.path, BothHooks if node.options.plain else BatchedHook
        layer = kind(inputs.w[path], inputs.state[path], inputs.carry.get(path))
        y, layer = layer.call_and_update(inputs.x, rng=inputs.key)
        return Outputs(y, {path: layer.state}, {path: layer.carry} if inputs.carry else {})

    # Transformations

    def run_jit(self, node, inputs):
        return jax.jit(lambda inputs: self.inner(node, inputs))(inputs)

    def run_checkpoint(self, node, inputs):
        policy = POLICIES[node.options.policy]
        return jax.checkpoint(lambda inputs: self.inner(node, inputs), policy=policy)(inputs)

    def run_scan(self, node, inputs):
        reverse = node.options.reverse
        if not node.options.stacked:
            step = lambda outputs, _: (self.inner(node, inputs.after(outputs)), None)
            return lax.scan(step, inputs.unchanged(inputs.x), length=STEPS, reverse=reverse)[0]

        def run_one(x, variables):
            y, *updates = self.inner(node, Inputs(*variables, x, *inputs[4:]))
            return y, updates

        y, updates = lax.scan(run_one, inputs.x, inputs[:3], reverse=reverse)
        return Outputs(y, *updates)

    def run_while(self, node, inputs):
        step = lambda _, outputs: self.inner(node, inputs.after(outputs))
        return lax.fori_loop(inputs.zero, inputs.zero + STEPS, step, inputs.unchanged(inputs.x))

    def run_cond(self, node, inputs):
        first, second = (functools.partial(self.run, child) for child in node.children)
        return lax.cond(inputs.zero == node.options.take, first, second, inputs)

    def run_example_cond(self, node, inputs):
        branch = lambda inputs: self.inner(node, inputs).y
        return inputs.unchanged(lax.cond(inputs.x.sum() > 0, branch, lambda own: own.x, inputs))

    def _with_rule(self, node, inputs, define):
        def plain(primals, rest):
            return self.inner(node, rest._replace(**primals)).y

        primals = {name: getattr(inputs, name) for name in ("w", "carry", "x")}
        rest = inputs._replace(state=lax.stop_gradient(inputs.state), **dict.fromkeys(primals))
        return inputs.unchanged(define(plain, self.rule_gain(node))(primals, rest))

    def run_custom_jvp(self, node, inputs):
        def define(plain, gain):
            def rule(args, tangents):
                y, tangent = jax.jvp(lambda own: plain(own, args[1]), args[:1], tangents[:1])
                return y, gain * tangent

            function = jax.custom_jvp(plain)
            function.defjvp(rule)
            return function

        return self._with_rule(node, inputs, define)

    def run_custom_vjp(self, node, inputs):
        def define(plain, gain):
            def backward(args, cotangent):
                _, pull_back = jax.vjp(lambda own: plain(own, args[1]), args[0])
                return *pull_back(gain * evaluation.bend(node.options.rule, cotangent)), None

            function = jax.custom_vjp(plain)
            function.defvjp(lambda *args: (plain(*args), args), backward)
            return function

        return self._with_rule(node, inputs, define)

    # Maps

    def map(self, node, inputs, is_mapped):
        if node.kind == "shard_map":
            return self._shard_map(node, inputs, is_mapped)
        options = node.options
        if options.shards:
            place = jax.reshard if options.shards == "explicit" else lax.with_sharding_constraint
            inputs = _where_mapped(lambda x: place(x, jax.P(mesh_axes(node))), inputs, is_mapped)

        in_axes = Inputs(*(0 if flag else None for flag in is_mapped))
        is_shared = node.keeps_state_shared and not options.members
        out_axes = Outputs(options.axis, None if is_shared else 0, 0)
        if is_mapped.x and options.via != "objects":
            inputs = inputs._replace(x=jnp.moveaxis(inputs.x, 0, options.axis))
            in_axes = in_axes._replace(x=options.axis)
        closed = {
            field: value
            for field, value, flag in zip(Inputs._fields, inputs, is_mapped, strict=True)
            if options.closure and not flag
        }
        function = lambda own: self.inner(node, own._replace(**closed))
        name = {"own": node.path, None: None}.get(options.name) or (
            options.name and getattr(jaxcau, options.name)
        )
        run = getattr(self, f"_by_{options.via}")
        outputs = run(
            node, function, inputs._replace(**dict.fromkeys(closed)), in_axes, out_axes, name
        )
        outputs = replicated(outputs)
        return outputs._replace(y=jnp.moveaxis(outputs.y, options.axis, 0))

    def _by_vmap(self, node, function, inputs, in_axes, out_axes, name):
        return jax.vmap(function, (in_axes,), out_axes, name)(inputs)

    def _by_chunks(self, node, function, inputs, in_axes, out_axes, name):
        options = node.options
        return jaxcau.vmap_chunked(
            function,
            (in_axes,),
            out_axes,
            axis_name=name,
            chunk_size=options.chunk,
            recompute=options.recompute,
            memory_limit=options.memory_limit,
            axis_0_is_sharded=mesh_axes(node) if options.shards == "auto" else None,
        )(inputs)

    def _by_objects(self, node, function, inputs, in_axes, out_axes, name):
        options = node.options

        def on_object(item, own):
            tokens = evaluation.make_tokens(item["x"], len(item["slots"]))
            term = tokens.sum() + (PoolTokens(options.ragged)(tokens) if options.ragged else 0)
            return function(own._replace(x=item["x"] + lax.sin(term) / 2))

        kinds = evaluation.object_kinds(node)
        stack = jaxcau.ObjectStack(
            *(
                {"x": x, "slots": np.zeros(1 + k, np.int32)}
                for x, k in zip(inputs.x, kinds, strict=True)
            )
        )
        given = {"axis_name": name, "chunk_size": options.chunk}
        if not options.as_stack:
            return stack.vmap(on_object, (in_axes,), out_axes, **given)(inputs._replace(x=None))
        spec = out_axes._replace(y=0)
        parts = stack.map(on_object, (in_axes,), spec, **given)(inputs._replace(x=None))
        return Outputs(
            *(
                part if axis is None else part.vmap(lambda item: item, out_axes=axis)()
                for part, axis in zip(parts, out_axes, strict=True)
            )
        )

    def _shard_map(self, node, inputs, is_mapped):
        names, check_vma = mesh_axes(node), node.options.check_vma
        spec = lambda flag: jax.P(names) if flag else jax.P()
        own_outputs = Outputs(True, not node.keeps_state_shared, True)

        def on_device(block):
            own = _where_mapped(lambda x: x[0], block, is_mapped)
            if own_outputs.state and check_vma:
                own = own._replace(state=vary(own.state, names))
            return _where_mapped(lambda x: x[None], self.inner(node, own), own_outputs)

        return jax.shard_map(
            on_device,
            in_specs=(Inputs(*map(spec, is_mapped)),),
            out_specs=Outputs(*map(spec, own_outputs)),
            check_vma=check_vma,
        )(inputs)


def _where_mapped(function, fields, flags):
    pairs = zip(fields, flags, strict=True)
    return type(fields)(
        *(jax.tree.map(function, field) if flag else field for field, flag in pairs)
    )
