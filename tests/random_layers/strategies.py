"""Drawing programs."""

import itertools
import math

import hypothesis
from hypothesis import strategies as st

from .programs import DEFAULTS, FORWARD, NONLINEAR, PROGRAM, REVERSE, is_valid

WAYS = {
    "vmap": 4,
    "nested axes": 5,
    "chunks": 8,
    "objects": 4,
    "objects in chunks": 3,
    "vmap on auto shards": 0.5,
    "vmap on explicit shards": 1,
    "chunks on auto shards": 1,
    "chunks on explicit shards": 1.5,
    "shard_map": 2.5,
}
"""With the weight of each in a search."""

MESHES = {(2,): 3, (4,): 1, (2, 2): 1}
TRANSFORMATIONS = {
    **{"layer": 4, "jit": 2, "checkpoint": 2, "scan": 3, "cond": 2, "while": 1},
    **{"example_cond": 1, "custom_jvp": 1, "custom_vjp": 2},
    **dict.fromkeys(FORWARD + REVERSE, 0.5),
    **{"grad": 2, "jvp": 1},
}


class _Builder:
    def __init__(self, draw):
        self.draw = draw
        self.has_name = False
        self.rules = []

    def pick(self, weights):
        """One key of `weights`, or one item of a list."""
        if isinstance(weights, dict):
            weights = [key for key, weight in weights.items() for _ in range(int(2 * weight))]
        return self.draw(st.sampled_from(weights))

    def chance(self, percent):
        return self.pick([False] * (100 - percent) + [True] * percent)

    def node(self, kind, *children, **options):
        return kind, _without_defaults(options, DEFAULTS[kind]), *children

    def rule(self, percent):
        return self.pick(self.rules) if self.rules and self.chance(percent) else None

    def leaf(self):
        """Often with a custom rule before or after it, whose cotangent then passes through it."""
        leaf = self.plain_leaf()
        if not (rule := self.rule(40)):
            return leaf
        other = self.node("rule", rule=rule, on_weight=self.chance(50))
        other = self.node("layer", other) if self.chance(25) else other
        return self.node("chain", *((other, leaf) if self.chance(65) else (leaf, other)))

    def plain_leaf(self):
        if self.chance(1):
            return self.node("layer", self.node("unpooled_state"))
        kinds = {"pool": 13, "whole": 2, "hook": 2, "batch_norm": 1.5, "noise": 2, "cell": 1}
        kinds |= {"affine": 0.5, "pool_in_rule": 0.5, "collective": 6 * self.has_name}
        kind = self.pick(kinds)
        leaf = self.node(kind, **self.leaf_options(kind))
        is_layer = kind not in ("hook", "batch_norm") and self.chance(50)
        return self.node("layer", leaf) if is_layer else leaf

    def leaf_options(self, kind):
        masks = [None, None, "rows", "entries"]
        if kind == "pool":
            fn = self.pick(
                {"mean": 2, "sum": 2, "max": 1.5, "min": 1, "moments": 2, "moments_of_all": 1}
                | {"size": 0.5, "index": 1.5}
                | {"logsumexp": 1.5, "top_k": 2, "cumsum": 2, "segment_sum": 2}
            )
            if fn in ("size", "index"):
                return {"fn": fn}
            values = {"real": 6, "tree": 1, "integer": 1, "parameter": 1.5}
            special = "ties" if fn in ("max", "min", "top_k", "logsumexp") else "complex"
            values |= {"bfloat16": 0.5, "float16": 0.5, special: 3}
            options = {"fn": fn, "value": self.pick(values), "mask": self.pick(masks)}
            if fn == "top_k":
                options["k"] = self.pick([1, 2, 2, 3, 5])
            if fn == "segment_sum":
                options["one_segment"] = self.chance(15)
            return options | {"rule": self.rule(20)}
        if kind == "whole":
            return {"fn": self.pick(["cumsum", "contrast", "shared"]), "operand": self.chance(60)}
        if kind == "hook":
            return {"plain": self.chance(50), "carry": self.chance(40), "rng": self.chance(25)}
        if kind == "batch_norm":
            return {"mask": self.pick(masks[:3]), "eval": self.chance(10)}
        if kind == "collective":
            names = [
                "psum",
                "pmean",
                "pmax",
                "all_gather",
                "axis_index",
                "ppermute",
                "psum_scatter",
            ]
            return {"fn": self.pick(names)}
        if kind == "noise":
            return {"example_key": self.chance(50)}
        return {"mode": self.pick(["jvp", "vjp"])} if kind == "pool_in_rule" else {}

    def transformed(self, inner):
        kind = self.pick(TRANSFORMATIONS)
        if kind == "cond":
            other = self.leaf() if self.chance(40) else self.node("affine")
            take = self.pick([0, 1])
            return self.node(kind, *((other, inner) if take else (inner, other)), take=take)
        if kind == "scan":
            return self.node(kind, inner, stacked=self.chance(35), reverse=self.chance(25))
        if kind == "checkpoint":
            return self.node(kind, inner, policy=self.pick([None, None, "everything", "dots"]))
        if kind == "custom_vjp":
            return self.node(kind, inner, rule=self.pick([None, *NONLINEAR]))
        return self.node(kind, inner)

    def model(self, budget):
        """A function of one example, with about `budget` nodes besides its first leaf."""
        if budget == 0:
            return self.leaf()
        shape = self.pick({"transformed": 5, "chain": 3, "product": 1, "map": 2})
        if shape == "transformed":
            return self.transformed(self.model(budget - 1))
        if shape == "map":
            inner = self.side_axis(self.model(budget - 1), self.pick([None, None, "BATCH"]))
            return self.node("layer", inner) if self.chance(60) else inner
        first = self.pick(list(range(budget)))
        return self.node(shape, self.model(first), self.model(budget - 1 - first))

    def map(self, inner, via, size, **options):
        options |= {"via": via, "size": size, "closure": self.chance(40), "keys": self.chance(15)}
        options["axis"] = self.pick([0, 0, 1, -1])
        if via == "chunks":
            local = size // math.prod(options.get("mesh", ()))
            options["chunk"] = self.pick([*range(1, local)] * 5 + [local + 1])
            options["recompute"] = self.pick([None, True, False])
            options["memory_limit"] = 10**6 if self.chance(1) else None
        if via == "objects":
            options["kinds"] = self.pick(["ab", "ba", "aab", "abc", "cabba", "abbbb", "a"])
            options["ragged"] = self.pick([None] * 9 + ["mean", "max", "moments", "index"])
            options["as_stack"] = self.chance(15)
        return self.node("map", inner, **options)

    def any_map(self, inner, size, **options):
        via = self.pick({"vmap": 5, "chunks": 3, "objects": 0 if options.get("shared_x") else 1})
        if via == "objects" and self.chance(30):
            options["chunk"] = 1
        return self.map(inner, via, size, **options)

    def side_axis(self, inner, name=None):
        """An axis beside the batch: tokens or tasks, members of an ensemble, or samples."""
        size, role = self.pick([2, 2, 3]), self.pick({"data": 4, "members": 3, "independent": 1})
        if role == "independent":
            return self.any_map(inner, size, name="INDEPENDENT")
        if role == "data":
            return self.any_map(inner, size, name=name)
        if self.chance(50):
            return self.any_map(inner, size, name=name, members=True)
        if self.chance(25):
            noisy = self.node("layer", self.node("chain", self.node("noise"), inner))
            kind, options, body = self.any_map(noisy, size, shared_x=True)
            return kind, options | {"keys": True}, body
        return self.any_map(self.node("layer", inner), size, members=True, shared_x=True)

    def batched(self, way):
        name = self.pick({None: 5, "own": 2, "BATCH": 2})
        self.has_name = name == "own"
        model = self.model(self.pick({0: 2, 1: 4, 2: 3, 3: 1}))
        self.has_name = False
        if way in ("vmap", "chunks", "objects"):
            size = self.pick({3: 2, 4: 2, 5: 3, 2: 1, 1: 0.5, 7: 0.5})
            return self.map(model, way, size, name=name)
        if way == "objects in chunks":
            size = self.pick([3, 4, 5, 7])
            return self.map(model, "objects", size, name=name, chunk=self.pick([1, 2, 2, 3]))
        if way in ("nested axes", "shard_map"):
            inner = self.any_map(model, self.pick([2, 3]), name=name)
            inner = self.transformed_trunk(inner) if self.chance(30) else inner
            if way == "nested axes":
                return self.any_map(inner, self.pick([2, 3]), name="BATCH")
            return self.node("shard_map", inner, mesh=self.pick(MESHES), check_vma=self.chance(80))
        via, _, shards, _ = way.split()
        mesh = self.pick(MESHES)
        size = math.prod(mesh) * self.pick([2, 3] if via == "chunks" else [1, 2])
        return self.map(model, via, size, name=name, shards=shards, mesh=mesh)

    def transformed_trunk(self, inner):
        return self.side_axis(inner) if self.chance(35) else self.transformed(inner)

    def program(self, way):
        derivatives = {None: 4, "grad": 9, "jvp": 2}
        derivatives |= {"jvp of grad": 0.5, "grad of grad": 0.5, "grad of jvp": 0.5}
        derivative = self.pick(derivatives)
        # With no derivative outside, a rule makes a valid program only if there is one inside.
        if derivative or self.chance(40):
            is_forward = derivative in ("jvp", "grad of jvp")
            self.rules = ["jvp"] if is_forward else ["tanh", "tanh", "clip", "clip", "jvp"]
        tree = self.batched(way or self.pick(WAYS))
        for _ in range(self.pick({0: 5, 1: 4, 2: 1})):
            tree = self.transformed_trunk(tree)
        options = {
            "derivative": derivative,
            "x64": self.chance(35),
            "run": self.pick({None: 47.5, "compiled": 2, "eagerly": 0.5}),
            "legacy_key": self.chance(20),
            "seed": self.pick(list(range(8))),
        }
        return _without_defaults(options, PROGRAM), tree


def _without_defaults(options, defaults):
    return {name: value for name, value in options.items() if value != defaults[name]}


@st.composite
def programs(draw, way=None):
    program = _Builder(draw).program(way)
    hypothesis.assume(is_valid(program))
    return program


def distinct_programs(seed, way=None):
    """Endless programs that differ in more than their data. The same for the same arguments."""
    seen = set()
    for round_number in itertools.count():
        # Hypothesis starts with the simplest, and follows each draw with variations of it.
        for program in _draw(programs(way), f"{seed} {round_number}")[::-2]:
            if (identity := repr((program[0].get("derivative"), program[1]))) not in seen:
                seen.add(identity)
                yield program


def _draw(strategy, seed):
    drawn = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=50,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def collect(program):
        drawn.append(program)

    collect()
    return drawn
