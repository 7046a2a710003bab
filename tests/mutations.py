"""Make each of these faults in a copy of the source, and expect a test to fail.

python -m tests.mutations [parts of names]
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Mutation(NamedTuple):
    source: str
    old: str
    new: str
    tests: str
    keywords: str = ""


WHOLE_BATCH = "transforms/chunked/test_chunked_equals_the_function.py"
ARGUMENTS = "transforms/chunked/test_arguments_effects_and_extensions.py"
MORE_POOLING = "layers/test_more_ways_to_pool.py"
FREEING = "interpreters/plan/test_stored_values_are_freed.py"
ROWWISE = "transforms/chunked_maps/test_opaque_code_is_transformed.py"
CONTROL_FLOW = "interpreters/cuts/test_chunks_through_control_flow.py"

MUTATIONS = {
    # Layers and pooling
    "the pool's transpose does not pool": Mutation(
        "rules/transpose.py",
        "return pool_p.bind(*cotangents, reduction=SUM, **params)",
        "return [jax.lax.broadcast_in_dim(cotangents[0], parts[0].aval.shape, "
        "[a for a in range(parts[0].aval.ndim) if a not in params['axes']])]",
        "layers/test_transformations.py",
    ),
    "dead-code elimination drops the tags": Mutation(
        "rules/dce.py",
        "    params = eqn.params | {",
        "    unmapped = core.Literal(False, eqn.invars[0].aval.update(shape=()))\n"
        "    eqn = eqn.replace(invars=[unmapped] * NUM_TAGS + eqn.invars[NUM_TAGS:])\n"
        "    params = eqn.params | {",
        "layers/test_transformations.py",
    ),
    "a linear call loses its tags": Mutation(
        "rules/jvp.py",
        "*as_residuals(Tags(*tags))",
        "*[False] * NUM_TAGS",
        "layers/test_transformations.py",
    ),
    "an ensemble is taken for the batch": Mutation(
        "primitives/axes.py",
        "inputs_mapped and not layer_mapped",
        "inputs_mapped",
        "layers/test_which_axis.py",
    ),
    "state has a gradient": Mutation(
        "rules/jvp.py",
        "list(map(zero_tangent, primals))",
        "list(tangents)",
        "layers/test_fields_and_modes.py",
    ),
    "a pool takes any axis for the batch": Mutation(
        "rules/batching.py",
        "pools = pools_over(axis, spans)",
        "pools = True",
        "layers/test_which_axis.py",
    ),
    "an outer batch axis does not stride the index": Mutation(
        "rules/batching.py", " * jnp.asarray(count, np.int32)", "", "layers/test_example_keys.py"
    ),
    "a tag forgets that it is mapped": Mutation(
        "rules/batching.py",
        "shape=(axis.size, *shape)), 0",
        "shape=shape), None",
        "layers/test_which_axis.py",
    ),
    "a whole-batch function pools over no axis": Mutation(
        "rules/batching.py",
        "    if is_batch_axis(axis):\n        mapped",
        "    if False:\n        mapped",
        "layers/test_whole_batch_functions.py",
    ),
    "shared state may become mapped": Mutation(
        "rules/batching.py",
        "if new and not old:",
        "if False:",
        "layers/test_state_that_is_not_shared.py",
    ),
    "a running sum puts an outer batch axis last": Mutation(
        "rules/running_sum.py",
        "(0,) * pools + tuple(position + 1 for position in axes)",
        "tuple(position + 1 for position in axes) + (0,) * pools",
        MORE_POOLING,
    ),
    "an outer batch axis cannot join a segment sum": Mutation(
        "rules/segment_sum.py",
        "return pool(SUM, [table], spans=spans)[0], None",
        "return table, None",
        MORE_POOLING,
    ),
    "a running sum is its own transpose": Mutation(
        "rules/running_sum.py", "reverse=not reverse", "reverse=reverse", MORE_POOLING, "shares"
    ),
    "a segment's cotangent is not pooled": Mutation(
        "rules/segment_sum.py",
        "pool(SUM, [cotangent], spans=spans)[0]",
        "cotangent",
        MORE_POOLING,
        "shares",
    ),
    # Kinds of object
    "results come in the order of the kinds": Mutation(
        "interpreters/kinds/rows.py",
        "np.argsort(np.concatenate(positions))",
        "np.arange(sum(map(len, positions)))",
        "transforms/object_stack/test_mapping_over_objects.py",
    ),
    "an outer batch axis cannot join the kinds' totals": Mutation(
        "interpreters/kinds/runner.py",
        "if task.spans is None:",
        "if True:",
        "transforms/object_stack/test_pooling_across_kinds.py",
    ),
    # The rules of chunked_p
    "its JVP takes the tangents in reverse": Mutation(
        "rules/chunked.py",
        "*handed_on, *select(tangents, nonzero)]",
        "*handed_on, *select(tangents, nonzero)[::-1]]",
        WHOLE_BATCH,
        "gradient_inside",
    ),
    "its transpose drops the cotangents": Mutation(
        "rules/chunked.py",
        "    if not any(nonzero):",
        "    if any(nonzero):",
        WHOLE_BATCH,
        "gradient_inside",
    ),
    "its batching rule hides a vmap from the layers": Mutation(
        "rules/chunked.py",
        " and not is_visible:",
        ":",
        ARGUMENTS,
        "outer_vmap",
    ),
    "its dead-code rule keeps every result": Mutation(
        "rules/chunked.py",
        "pe.dce_rules[chunked_p] = compat.dce_rule(prune_chunked)",
        "",
        WHOLE_BATCH,
        "unused",
    ),
    "its JVP repeats an io_callback": Mutation(
        "rules/chunked.py",
        "        *unrepeatable_results(forward),\n",
        "",
        ARGUMENTS,
        "io_callback",
    ),
    "its JVP lets a rule see half a cotangent": Mutation(
        "rules/second_copies.py",
        "if not all(map(_is_linear, rules)):",
        "if False:",
        WHOLE_BATCH,
        "wide_rule",
    ),
    "its eager cache takes any function for another": Mutation(
        "interpreters/fit/lowering.py", "self.graph.fingerprint(), ", "", ARGUMENTS
    ),
    "its lowering narrows 64-bit types": Mutation(
        "interpreters/fit/lowering.py",
        'function."""\n    with for_rewriting(params["call_jaxpr"]), ',
        'function."""\n    with ',
        ARGUMENTS,
        "64_bits",
    ),
    # The rules of rowwise_p and unmapped_p
    "a row-wise JVP prints again": Mutation(
        "rules/rowwise.py",
        "function=function, is_quiet=True",
        "function=function, is_quiet=False",
        ROWWISE,
    ),
    "a row-wise JVP takes the tangents in reverse": Mutation(
        "rules/rowwise.py", "(residuals)(*dxs)", "(residuals)(*dxs[::-1])", ROWWISE
    ),
    "a row-wise transpose takes the cotangents in reverse": Mutation(
        "rules/rowwise.py", "*avals)(out_cotangents)", "*avals)(out_cotangents[::-1])", ROWWISE
    ),
    "a row-wise batching rule does not move the rows": Mutation(
        "rules/rowwise.py",
        "in_axes = tuple(map(moved_by_vmap, function.in_axes, dims))",
        "in_axes = function.in_axes",
        ROWWISE,
    ),
    "a rule on a shared value becomes row-wise": Mutation(
        "rules/rowwise.py", " and not _has_shared_work(function, sample, values)", "", ROWWISE
    ),
    # Control flow
    "each chunk adds a loop's first carry": Mutation(
        "interpreters/cuts/control/through.py",
        "as_part(x, chunk) if self.layouts.get(slot) is SUMMED else x",
        "x",
        CONTROL_FLOW,
    ),
    "each chunk adds a branch's shared result": Mutation(
        "interpreters/cuts/control/through.py",
        "if isinstance(layout, Cut) else as_part(x, chunk)",
        "if isinstance(layout, Cut) else x",
        CONTROL_FLOW,
    ),
    "a loop stops by one chunk's part of a sum": Mutation(
        "interpreters/cuts/control/bodies.py",
        "sums.linear_operands(node, is_part) if any(is_part) else []",
        "[]",
        CONTROL_FLOW,
        "predicate",
    ),
    "a stacked result keeps its axis": Mutation(
        "interpreters/cuts/control/through.py",
        "axis=layout.axis + 1",
        "axis=layout.axis",
        CONTROL_FLOW,
    ),
    "each chunk repeats a body's effects": Mutation(
        "interpreters/cuts/control/bodies.py", "if node.has_effects:", "if False:", CONTROL_FLOW
    ),
    "a body reads a part as if it were the total": Mutation(
        "interpreters/cuts/control/bodies.py",
        "way.carry or reads_a_part or",
        "way.carry or",
        CONTROL_FLOW,
    ),
    "a reversed scan is unrolled forwards": Mutation(
        "interpreters/graph/flattening.py",
        'reversed(order) if scan.params["reverse"] else order',
        "order",
        CONTROL_FLOW,
    ),
    # Planning and running
    "the remainder starts one row early": Mutation(
        "interpreters/run/loops.py",
        "self.remainder, self._start(self.count),",
        "self.remainder, self._start(self.count) - 1,",
        WHOLE_BATCH,
        "bit_for_bit",
    ),
    "a stored value is freed by its first reader": Mutation(
        "interpreters/plan/schedule.py",
        "readers[-1].freed.append(var)",
        "readers[0].freed.append(var)",
        WHOLE_BATCH,
        "any_chunk_size",
    ),
    "a stored value is never freed": Mutation(
        "interpreters/plan/schedule.py", "            readers[-1].freed.append(var)\n", "", FREEING
    ),
    "a reused buffer is read a chunk late": Mutation(
        "interpreters/run/loops.py", "fetch(stored, step + 1)", "fetch(stored, step)", FREEING
    ),
    "a pass stores rows that are not its own": Mutation(
        "interpreters/plan/storage.py",
        " & problem.in_chunks[p]",
        "",
        "random_functions",
        "outlives",
    ),
    "a long sum has one level": Mutation(
        "interpreters/run/totals.py",
        "has_groups = can_drift and",
        "has_groups = False and",
        WHOLE_BATCH,
        "stall",
    ),
    "a compared value is computed again": Mutation(
        "interpreters/cuts/ties/protections.py",
        "self.exact.update(forks)",
        "pass",
        MORE_POOLING,
        "survives",
    ),
    "a cast of a part is taken for linear": Mutation(
        "interpreters/cuts/sums.py",
        "linear[0] = _is_exact_cast(node.inputs[0].aval.dtype, node.outputs[0].aval.dtype)",
        "linear[0] = True",
        "interpreters/cuts/test_work_on_totals.py",
        "waits",
    ),
    "a split scan adds up totals whose factor changes": Mutation(
        "interpreters/cuts/control/fission.py",
        "if stacked > _SMALL and _only_adds_multiples(scan, late, handed, varying):",
        "if stacked > _SMALL:",
        "interpreters/cuts/test_work_on_totals.py",
        "many_steps",
    ),
    "a namesake is taken for the primitive": Mutation(
        "jaxprs/known.py",
        'return eqn.primitive.name if is_known(eqn.primitive) else ""',
        "return eqn.primitive.name",
        "interpreters/ways/test_rules_know_their_primitives.py",
        "namesake",
    ),
    "equal equations stay apart": Mutation(
        "interpreters/graph/flattening.py",
        "elif originals is not node.outputs:",
        "elif False:",
        "interpreters/cuts/test_ties.py",
        "twice",
    ),
    "a maximum is not restored": Mutation(
        "interpreters/cuts/ties/protections.py",
        "self.restored |= dict.fromkeys(readers, extremes)",
        "pass",
        "interpreters/cuts/test_ties.py",
        "survives",
    ),
    "a value is not shielded from a gather": Mutation(
        "interpreters/cuts/ties/finding.py",
        "return node.name in _ONE_TO_ONE or",
        "return node.name in _ONE_TO_ONE | _MOVES or",
        "interpreters/cuts/test_ties.py",
        "within_one_chunk",
    ),
}

NEIGHBOURS = "interpreters/cuts/test_neighbouring_rows.py"
LOOPS = "interpreters/loops/test_loops_are_fitted.py"
AXES = "interpreters/fit/test_axes_are_found.py"

MUTATIONS |= {
    "overlaps: a reader gets only the chunk's own rows": Mutation(
        "interpreters/plan/windows.py",
        "return window.for_operand(near, cut) if near else window",
        "return window",
        NEIGHBOURS,
        "a_move",
    ),
    "overlaps: a result gets the rows that are shared": Mutation(
        "interpreters/run/windowed.py",
        "operand(var, cut, windows.own(cut))",
        "operand(var, cut, next(iter(copies.get(var, [windows.own(cut)]))))",
        NEIGHBOURS,
        "each_row_once",
    ),
    "overlaps: the last chunk stops where the rows do": Mutation(
        "interpreters/plan/windows.py",
        "if self._is_last and cut and not cut.is_all:",
        "if False:",
        NEIGHBOURS,
        "a_move",
    ),
    "overlaps: a window ignores the strides": Mutation(
        "interpreters/plan/windows.py",
        "Window(low // grain * grain, ",
        "Window(low, ",
        NEIGHBOURS,
        "a_move or a_random_chain",
    ),
    "overlaps: joined windows end with the second": Mutation(
        "interpreters/plan/windows.py", "high=max(a.high, b.high)", "high=b.high", NEIGHBOURS
    ),
    "overlaps: a mirror image is read from the wrong end": Mutation(
        "interpreters/ways/chunks.py",
        "return near.low - self.start - self.size",
        "return near.low - self.start",
        NEIGHBOURS,
        "foreign",
    ),
    "overlaps: the row after the end is no padding": Mutation(
        "interpreters/ways/chunks.py",
        "(positions >= 0) & (positions < length), near.axis",
        "(positions >= 0) & (positions <= length), near.axis",
        NEIGHBOURS,
    ),
    "overlaps: chunks do not agree on a seam": Mutation(
        "interpreters/run/windowed.py",
        "(var.has_seam or (var.is_fork and var in reread))",
        "(var.is_fork and var in reread and not var.has_seam)",
        NEIGHBOURS,
        "one_winner",
    ),
    "overlaps: a value has a copy for each window": Mutation(
        "interpreters/run/windowed.py",
        "(var.has_seam or (var.is_fork and var in reread))",
        "var.has_seam",
        NEIGHBOURS,
        "copy",
    ),
    "loops: a body that runs again scans forwards": Mutation(
        "interpreters/loops/copying.py", 'self.node.params["reverse"], ', "False, ", LOOPS
    ),
    "loops: an effect may be repeated": Mutation(
        "interpreters/loops/copying.py",
        "return not any(own.may_differ for own in (node, *inner))",
        "return True",
        LOOPS,
        "effects",
    ),
    "loops: a body that runs again breaks a tie": Mutation(
        "interpreters/loops/rerunning.py",
        "return is_contained or operands.isdisjoint(replaced)",
        "return True",
        LOOPS,
        "separates",
    ),
    "loops: a value that is computed inside breaks a tie": Mutation(
        "interpreters/loops/sinking.py",
        "return not (leaving or goes_round or has_both_copies or tie.is_open)",
        "return True",
        LOOPS,
        "separates",
    ),
    "loops: a chain breaks a tie": Mutation(
        "interpreters/loops/chains.py",
        "if not can_repeat(node, forks)}",
        "if not can_repeat(node, set())}",
        LOOPS,
        "separates",
    ),
    "loops: a table is scanned beyond its end": Mutation(
        "interpreters/loops/lookups.py",
        "0 <= end < table.shape[axis] for",
        "0 <= end <= table.shape[axis] for",
        LOOPS,
        "table",
    ),
    "loops: a table that is read backwards is scanned forwards": Mutation(
        "interpreters/loops/lookups.py",
        "return x if table.count.stride > 0 else lax.rev(x, [0])",
        "return x",
        LOOPS,
        "table",
    ),
    "loops: a step may touch two rows of a carried table": Mutation(
        "interpreters/loops/lookups.py", "if len(rows) != 1 or ", "if not rows or ", LOOPS, "table"
    ),
    "loops: a count may wrap around": Mutation(
        "interpreters/loops/lookups.py",
        "return all(limits.min <= end <= limits.max for end in _ends(count, length))",
        "return True",
        LOOPS,
        "table",
    ),
    "recursion: a chunk's plan is not run": Mutation(
        "interpreters/run/runner.py",
        "run_plan(plan, operands) if plan else graph.run(*operands)",
        "graph.run(*operands)",
        AXES,
        "cut_again or cut_further",
    ),
    "recursion: a body's plan is not run": Mutation(
        "interpreters/run/runner.py",
        "own=own: run_plan(own, xs)",
        "body=body: body.run(*xs)",
        AXES,
        "body_of_a_loop",
    ),
    "recursion: a remainder takes the plan of a full chunk": Mutation(
        "interpreters/fit/one_cutting.py",
        "if fitter is usual:",
        "if True:",
        AXES,
        "cut_again or cut_further or nothing_divides",
    ),
    "recursion: any chunk is taken for another": Mutation(
        "interpreters/fit/fitting.py",
        "(graph.fingerprint(), self.depth, has_seams)",
        "(self.depth, has_seams)",
        AXES,
        "cut_again or cut_further or two_levels",
    ),
    "recursion: a chunk that is cut again may split a seam": Mutation(
        "interpreters/fit/one_cutting.py",
        "self._parent.has_seams and _may_split_a_seam(plan)",
        "False",
        "interpreters/plan",
        "seam",
    ),
    "recursion: the model is believed without a trial": Mutation(
        "interpreters/fit/limit.py",
        "guess if measured is None else measured.binding",
        "guess / _CAUTION_WITHOUT_A_TRIAL",
        "interpreters/fit",
        "limit and not full_size",
    ),
    "recursion: a search goes on when its effort is spent": Mutation(
        "interpreters/fit/fitting.py",
        "self.context.effort_left = _EFFORT_FOR_ANY_GRAPH + _EFFORT_PER_NODE * count",
        "self.context.effort_left = math.inf",
        "interpreters/plan",
        "effort",
    ),
}

# For each family of cuts: its file, a fault, and the cases that have one of its primitives.
FAMILIES = [
    (
        "elementwise",
        "axis if x.ndim and x.shape[axis] == length else None",
        "axis if x.ndim else None",
        "",
    ),
    ("shapes", "piece.positions.astype(", "(piece.positions + 1).astype(", "iota"),
    (
        "reductions",
        "piece.positions, other_axes(x.ndim, [axis])), axis)",
        "-piece.positions, other_axes(x.ndim, [axis])), axis)",
        "arg",
    ),
    ("products", "jnp.diff(ends, prepend=0)", "ends", "ragged"),
    ("windows", ' and tuple(params["padding"][axis]) == (0, 0)', "", "window"),
    ("slices", "Sliding(axis, -starts[axis]", "Sliding(axis, 1 - starts[axis]", "neighbours"),
    ("sliding", "x = piece.filled(x, self.near(), length, fill)", "pass", "neighbours"),
    ("indexing", 'if node.params["mode"] == Mode.CLIP:', "if False:", "scatter"),
    ("sequences", "0 if reverse else -1", "-1", "cum"),
    ("random_bits", "(first ^ second)", "first", "random"),
    (
        "linalg",
        'node.inputs[0].ndim - len(node.params["fft_lengths"])',
        "node.inputs[0].ndim",
        "fft",
    ),
]
MUTATIONS |= {
    f"a wrong way to cut {family}": Mutation(
        f"interpreters/ways/families/{family}.py", old, new, "interpreters", keywords
    )
    for family, old, new, keywords in FAMILIES
}
MUTATIONS["a wrong way to cut rowwise"] = Mutation(
    "interpreters/ways/families/rowwise.py",
    "widened(y) if value in from_rows else as_part(y, piece.chunk)",
    "as_part(y, piece.chunk)",
    ROWWISE,
)
MUTATIONS["an update may overwrite its source"] = Mutation(
    "rules/once.py",
    "if is_stored:",
    "if False:",
    "interpreters/ways/test_updates_in_place.py",
)
MUTATIONS["the whole function is no last resort"] = Mutation(
    "interpreters/fit/limit.py",
    "        if may_be_whole and self._fits(None):\n            return Choice(), None\n",
    "",
    "random_functions",
    "only and without and chunks",
)
MUTATIONS["a limit that is nearly met gets no more chunk sizes"] = Mutation(
    "interpreters/fit/last_resorts.py",
    "if is_a_near_miss() and not",
    "if False and not",
    "interpreters/fit",
    "nearly_met",
)
MUTATIONS["arguments of one length are never tried as one axis"] = Mutation(
    "interpreters/cuts/axes.py",
    "collections.ChainMap(own, *alike)",
    "own",
    "interpreters/fit",
    "tried_as_one",
)
MUTATIONS["a narrow value that is not stored is taken to be at hand"] = Mutation(
    "interpreters/plan/narrow.py",
    "            self._at_hand_in[bit] = at_hand\n",
    "",
    "interpreters/plan/test_narrow_values.py",
)
MUTATIONS["a plan that improves on a last resort is recalled along other axes"] = Mutation(
    "interpreters/fit/limit.py",
    "choice if is_own else choice._replace(lean=number)",
    "choice",
    "interpreters/fit",
    "only_the_arguments",
)
MUTATIONS["any batching rule is trusted"] = Mutation(
    "interpreters/ways/families/foreign.py",
    "for axis in range(values[0].ndim + 1))",
    "for axis in range(1))",
    ARGUMENTS,
    "no_rule",
)


def first_failure(mutation):
    """The first test that fails on the mutated source, or None."""
    with tempfile.TemporaryDirectory() as folder:
        for name in "jaxcau", "tests", "benchmarks":
            shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("*.pyc"))
        for name in "conftest.py", "pyproject.toml":
            shutil.copy(ROOT / name, folder)
        path = Path(folder, "jaxcau", mutation.source)
        text = path.read_text(encoding="utf-8")
        assert text.count(mutation.old) == 1, f"{mutation.source} has changed. Update the mutation."
        path.write_text(text.replace(mutation.old, mutation.new), encoding="utf-8")
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", f"tests/{mutation.tests}"]
        command += ["-k", mutation.keywords]
        output = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
    return next((line for line in output.splitlines() if line.startswith("FAILED")), None)


def main():
    failures = []
    for name in (name for name in MUTATIONS if any(map(name.count, sys.argv[1:] or [""]))):
        failures.append(first_failure(MUTATIONS[name]))
        print(f"{name}\n  {failures[-1] or 'NO TEST FAILED'}", flush=True)
    return None in failures


if __name__ == "__main__":
    sys.exit(main())
