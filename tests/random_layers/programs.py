"""Programs as plain data, and the manual's rules for which vmap is the batch.

A program is `(options, node)`, and a node is `(kind, options, *children)`:

    ({"derivative": "grad"}, ("map", {"via": "chunks", "chunk": 2}, ("layer", {}, ("pool", {}))))

A node takes an input `x` to an output of the same shape. The maps in the unbranched run of nodes
at the root split the axes of the program's input. Any other map makes up an axis, and sums it away.
"""

import dataclasses
import math
from types import SimpleNamespace

PROGRAM = {"derivative": None, "x64": False, "run": None, "legacy_key": False, "seed": 0}
"""`run` is "eagerly" or "compiled"; None is `jax.jit`, with XLA only where there is a mesh."""

LEAVES = {
    "affine": {},
    "cell": {},
    "noise": {"example_key": False},
    "pool": {
        "fn": "mean",
        "value": "real",
        "mask": None,
        "local": False,
        "k": 2,  # Of top_k.
        "one_segment": False,  # All the examples share their segment id.
        "rule": None,  # On the pooled value.
    },
    "whole": {"fn": "cumsum", "operand": False},
    "hook": {"plain": False, "carry": False, "rng": False},
    "batch_norm": {"mask": None, "eval": False},
    "collective": {"fn": "psum"},
    "pool_in_rule": {"mode": "jvp"},
    "rule": {"rule": "tanh", "on_weight": False},
    "unpooled_state": {},
}
NONLINEAR = ("clip", "tanh")
"""The values of `rule` that are not linear in the cotangent. The other is "jvp"."""
RULES = ("custom_jvp", "custom_vjp")
FORWARD, REVERSE = ("jvp", "jacfwd", "linearize"), ("grad", "vjp", "jacrev")
WRAPPERS = {
    "map": {
        "size": 3,
        "via": "vmap",  # or "chunks", "objects"
        "name": None,  # or "BATCH", "INDEPENDENT", "own"
        "axis": 0,
        "members": False,  # Parameters and state are mapped: an ensemble.
        "shared_x": False,
        "keys": False,
        "closure": False,  # What is shared is closed over, and not passed with an axis of None.
        "chunk": None,
        "recompute": None,
        "memory_limit": None,
        "kinds": "ab",  # Repeated to the size: the kind of each object.
        "ragged": None,  # How to pool over the tokens, of which each kind has its own number.
        "as_stack": False,  # ObjectStack.map
        "shards": None,  # or "auto", "explicit"
        "mesh": (2,),
    },
    "shard_map": {"mesh": (2,), "check_vma": True},
    "checkpoint": {"policy": None},
    "scan": {"stacked": False, "reverse": False},
    "custom_vjp": {"rule": None},
    **{kind: {} for kind in ("layer", "jit", "while", "example_cond", "custom_jvp")},
    **{kind: {} for kind in FORWARD + REVERSE},
}
PAIRS = {"chain": {}, "product": {}, "cond": {"take": 0}}
DEFAULTS = LEAVES | WRAPPERS | PAIRS

DERIVATIVES = {
    None: (),
    "grad": ("grad",),
    "jvp": ("jvp",),
    "jvp of grad": ("jvp", "grad"),
    "grad of grad": ("grad", "grad"),
    "grad of jvp": ("grad", "jvp"),
}
OWN_LAYERS = ("layer", "hook", "batch_norm")
STEPS = 2
"""Of each scan and while_loop."""


class InvalidProgram(Exception):
    """JAX cannot run this program, or the manual gives it no meaning."""


@dataclasses.dataclass(frozen=True)
class Axis:
    """An enclosing map, as a call finds it."""

    name: str
    size: int
    role: str | None
    """"BATCH", "INDEPENDENT", "DEVICES", or None while no enclosing call has decided."""
    members: bool = False
    shared_x: bool = False
    has_keys: bool = False
    is_named: bool = False


@dataclasses.dataclass(eq=False)
class Node:
    kind: str
    options: SimpleNamespace
    path: str
    above: tuple["Node", ...]
    axes: tuple[Axis, ...]
    """From the outermost in."""
    derivatives: tuple[str, ...]
    """Those that are taken of this node."""
    splits_input: bool = False
    children: tuple["Node", ...] = ()
    batch: tuple[Axis, ...] = ()
    """The vmap axes that this call pools over."""
    met_ambiguous_axis: bool = False

    def __repr__(self):
        return f"{self.kind}@{self.path}"

    def walk(self):
        yield self
        for child in self.children:
            yield from child.walk()

    def is_under(self, *kinds):
        return any(node.kind in kinds for node in self.above)

    def up_to(self, ancestor):
        """The nodes between `ancestor` and this one."""
        return self.above[len(ancestor.above) + 1 :]

    def flag(self, name):
        return getattr(self.options, name, None)

    @property
    def size(self):
        return math.prod(self.options.mesh) if self.kind == "shard_map" else self.options.size

    @property
    def has_mesh(self):
        return self.kind == "shard_map" or bool(self.flag("shards"))

    @property
    def is_on_explicit_axis(self):
        return any(node.flag("shards") == "explicit" for node in self.above)

    @property
    def has_varying_types(self):
        return any(node.flag("check_vma") for node in self.above)

    @property
    def devices(self):
        """The enclosing shard_map's axis, if this call names it."""
        if self.kind in ("layer", "whole", "hook") or self.flag("local"):
            return ()
        return tuple(axis for axis in self.axes if axis.role == "DEVICES")

    @property
    def span(self):
        return self.devices + self.batch

    @property
    def pools(self):
        if self.kind == "batch_norm":
            return not self.options.eval
        return self.kind in ("pool", "whole", "hook", "pool_in_rule") or bool(self.flag("ragged"))

    @property
    def meeting_axes(self):
        """The axes on which this node's result depends on the other examples, or on their order."""
        if self.kind == "collective":
            return [axis for axis in self.axes if axis.is_named][-1:]
        return self.span if self.pools or self.draws else ()

    @property
    def has_state(self):
        if self.kind == "pool":
            return self.is_under("layer") and self.options.fn not in ("index", "cumsum")
        return self.kind in ("hook", "batch_norm", "unpooled_state")

    @property
    def has_carry(self):
        return self.kind == "cell" or bool(self.flag("carry"))

    @property
    def draws(self):
        return self.kind == "noise" or bool(self.flag("rng"))

    @property
    def keeps_state_shared(self):
        """For a map: whether all the state below it is pooled over its axis."""
        stateful = (node for node in self.walk() if node.has_state)
        return all(self.path in [axis.name for axis in node.span] for node in stateful)

    def leading_shape(self, field):
        """Of a leaf's "w", "state" or "carry"."""
        shape = []
        for node in self.above:
            if node.kind in ("map", "shard_map") and (field == "carry" or node.flag("members")):
                shape.append(node.size)
            elif node.flag("stacked"):
                shape.append(STEPS)
        return tuple(shape)


def resolve(program):
    """The program's options, with the defaults filled in, and its root `Node`."""
    options, tree = program
    options = SimpleNamespace(**PROGRAM | options)
    root = _resolve(tree, "n", (), (), DERIVATIVES[options.derivative], is_trunk=True)
    if sum(node.has_mesh for node in root.walk()) > 1:
        raise InvalidProgram("one mesh to a program")
    for node in root.walk():
        for problem, applies in _problems(node):
            if applies:
                raise InvalidProgram(problem)
    return options, root


def is_valid(program):
    try:
        resolve(program)
    except InvalidProgram:
        return False
    return True


def _resolve(tree, path, above, axes, derivatives, is_trunk):
    kind, given, *children = tree
    if unknown := given.keys() - DEFAULTS[kind].keys():
        raise KeyError(f"{kind} has no options {unknown}")
    node = Node(kind, SimpleNamespace(**DEFAULTS[kind] | given), path, above, axes, derivatives)
    if kind in ("map", "shard_map"):
        node.splits_input = is_trunk and not node.flag("shared_x")
        axes = (*axes, _axis_of(node))
    if kind in FORWARD + REVERSE:
        derivatives = (*derivatives, kind)

    decided = _decide(node, axes, has_carry=_has_carry(tree))
    node.batch = tuple(axis for axis in decided if axis.role == "BATCH")
    if kind == "layer":
        # Calls inside inherit the answer, and get a key that is already the example's own.
        axes = tuple(
            dataclasses.replace(axis, has_keys=axis.has_keys or axis.role == "BATCH")
            for axis in decided
        )
    is_trunk = is_trunk and len(children) == 1
    node.children = tuple(
        _resolve(child, f"{path}{i}", (*above, node), axes, derivatives, is_trunk)
        for i, child in enumerate(children)
    )
    return node


def _has_carry(tree):
    kind, options, *children = tree
    return kind == "cell" or options.get("carry", False) or any(map(_has_carry, children))


def _axis_of(node):
    options = node.options
    if node.kind == "shard_map":
        return Axis(node.path, node.size, "DEVICES")
    return Axis(
        node.path,
        node.size,
        role=options.name if options.name in ("BATCH", "INDEPENDENT") else None,
        members=options.members,
        shared_x=options.shared_x,
        has_keys=options.keys,
        is_named=options.name == "own",
    )


def _decide(node, axes, has_carry):
    """`axes`, with the role that each has for the call `node`."""
    has_parameters = node.kind in OWN_LAYERS or node.flag("operand")
    has_own_id = node.flag("fn") == "segment_sum" and not node.flag("one_segment")
    pools_parameter = node.flag("value") == "parameter" and not (node.flag("mask") or has_own_id)
    decided, found = [], False
    for axis in reversed(axes):
        role = axis.role
        if role is None:
            has_inputs = axis.members if pools_parameter else has_carry or not axis.shared_x
            is_ensemble = has_parameters and axis.members
            role = "BATCH" if has_inputs and not is_ensemble and not found else "INDEPENDENT"
            node.met_ambiguous_axis |= bool(has_inputs and is_ensemble)
        found |= role == "BATCH"
        decided.append(dataclasses.replace(axis, role=role))
    return tuple(reversed(decided))


def _problems(node):
    kind, flag, taken = node.kind, node.flag, set(node.derivatives)
    yield "third derivatives are slow", len(node.derivatives) > 2
    yield "while_loop has no transpose", kind == "while" and taken & set(REVERSE)
    is_vjp_rule = kind == "custom_vjp" or flag("mode") == "vjp"
    yield "custom_vjp has no JVP", is_vjp_rule and taken & set(FORWARD)
    yield "a rule that differentiates a custom_vjp", is_vjp_rule and node.is_under("custom_jvp")
    yield "a rule that transposes a loop", kind == "while" and node.is_under("custom_vjp")
    if kind == "pool_in_rule":
        yield "the rule is no true derivative", len(node.derivatives) > 1
    if flag("rule"):
        yield from _problems_of_rule(node)
    if kind == "unpooled_state":
        layer = node.above[-1]
        differs = any(not (axis.members or axis.shared_x) for axis in layer.batch)
        yield "state may differ along other axes", layer.kind != "layer" or not differs
        yield "the state is dropped", node.is_under("example_cond", *RULES)
        is_compared = node.has_varying_types and node.is_under("cond", "scan", "while")
        yield "JAX refuses state that starts to vary over devices", is_compared
    if kind == "pool":
        is_extreme = flag("fn") in ("max", "min", "top_k", "logsumexp")
        yield "complex values have no order", is_extreme and flag("value") == "complex"
        yield "takes no mask", flag("fn") in ("size", "index") and flag("mask")
    if kind == "collective":
        yield "no axis to name", not node.meeting_axes
        is_typed = node.has_varying_types or node.is_on_explicit_axis
        yield "JAX's collectives over a vmap axis fail on types that name a mesh", is_typed
    if kind == "hook" or flag("operand"):
        yield "a shared operand is mapped", any(axis.members for axis in node.batch)
    if kind == "example_cond":
        is_explicit = node.is_on_explicit_axis
        yield "JAX's cond cannot broadcast a NumPy operand along an explicit axis", is_explicit
    if node.is_under("example_cond"):
        yield "cond broadcasts what is shared", node.draws or flag("value") == "parameter"
        yield "devices must agree on a branch", kind in ("collective", "shard_map")
        yield "devices must agree on a branch", node.is_under("shard_map")
    if node.pools:
        yield "jit hides a per-example cond from the calls in it", _is_hidden_from_cond(node)
    if node.has_mesh:
        yield "only the program's input is sharded", not node.splits_input
    if kind == "map":
        is_in_layer = node.children[0].kind in OWN_LAYERS
        yield "a later call would see a mapped input", flag("shared_x") and not is_in_layer
        draws = any(below.draws for below in node.walk())
        is_mapped = flag("members") or (flag("keys") and draws)
        yield "nothing is mapped", flag("shared_x") and not is_mapped
        yield "an object is an input", flag("shared_x") and flag("via") == "objects"
        yield "only objects are ragged", flag("ragged") and flag("via") != "objects"
        yield "uneven shards", flag("shards") and node.size % math.prod(flag("mesh"))
        yield "objects are not sharded", flag("shards") and flag("via") == "objects"


def _is_hidden_from_cond(node):
    """A call sees the cond through a constant that is hoisted out of it, and jit hoists none.

    A layer around the jit has its own constant, and a layer around the cond reads the predicate.
    """
    for cond in node.above:
        if cond.kind == "example_cond" and cond.axes:
            around = [n.kind for n in cond.above if n.kind in ("layer", "map", "shard_map")]
            inside = [n.kind for n in node.up_to(cond) if n.kind in ("layer", "jit")]
            if around[-1] != "layer" and inside[:1] == ["jit"]:
                return True
    return False


def _problems_of_rule(node):
    """Where JAX's own answer depends on how the program is written, or the manual says so."""
    yield "the rule is not used", not node.derivatives
    if not node.derivatives:
        return
    # The innermost derivative uses the rule up, if the rule's operand has a tangent there.
    if len(node.derivatives) > 1:
        may_remain = node.derivatives[-1] in ("jacfwd", "jacrev") or node.kind == "custom_vjp"
        may_remain |= node.is_under(*RULES) or node.flag("value") == "integer"
        yield "JAX may drop a rule under a second derivative", may_remain
    if node.flag("rule") not in NONLINEAR:
        return
    yield "custom_vjp has no JVP", node.derivatives[-1] in FORWARD
    yield "a rule that differentiates a custom_vjp", node.is_under("custom_jvp")
    for mapped in node.above:
        if mapped.kind not in ("map", "shard_map"):
            continue
        is_shared = not mapped.flag("members") if node.flag("on_weight") else node.kind == "pool"
        if mapped.derivatives != node.derivatives:
            # Under vmap(grad) each example has its own cotangent, but not under shard_map(grad).
            yield "devices add their cotangents", mapped.kind == "shard_map" and node.kind == "pool"
        elif is_shared or mapped.flag("shared_x"):
            yield "the rule sees a part of its cotangent", _splits_cotangent(mapped, node)


def _splits_cotangent(mapped, node):
    """Whether a rule on a value that the map shares may run for each entry, or for each kind."""
    between = node.up_to(mapped)
    if any(above.kind in ("example_cond", "custom_vjp") for above in between):
        return True
    if mapped.kind == "shard_map":
        return not mapped.options.check_vma
    if mapped.options.shared_x and not node.flag("on_weight"):
        broadcasts = ("scan", "cond", "example_cond", "custom_vjp", "whole", "hook")
        return any(below.kind in broadcasts for below in mapped.walk())
    return mapped.options.via == "objects" and any(
        not any(mapped.path == axis.name for n in above.walk() if n.pools for axis in n.batch)
        for above in between
        if above.kind in ("scan", "cond") or above.flag("chunk")
    )


def ways_to_batch(root):
    """The names of the ways in which a program's pooling and keys meet their batch."""
    maps = {node.path: node for node in root.walk()}
    ways = set()
    for node in root.walk():
        ways |= {_way(maps[axis.name]) for axis in node.meeting_axes}
        if sum(axis.role == "BATCH" for axis in node.meeting_axes) > 1:
            ways.add("nested axes")
    return ways or {"no pooling over a batch"}


def _way(node):
    if node.kind == "shard_map":
        return "shard_map"
    via, shards = node.options.via, node.options.shards
    if via == "objects" and node.options.chunk:
        return "objects in chunks"
    return f"{via} on {shards} shards" if shards else via


def features(options, root):
    found = {f"derivative={options.derivative}", f"run={options.run}"}
    found |= {name for name in ("x64", "legacy_key") if getattr(options, name)}
    for node in root.walk():
        found.add(node.kind)
        for name, value in vars(node.options).items():
            is_default = value == DEFAULTS[node.kind][name]
            is_choice = name in ("fn", "value", "name", "mask", "ragged", "recompute", "rule")
            if is_choice and value is not None:
                found.add(f"{node.kind} {name}={value}")
            elif not is_default and name not in ("size", "via", "kinds", "mesh", "take", "k"):
                found.add(f"{node.kind} {name}")
    return found
