"""Break each rule in turn, in a copy of the source, and expect a test to fail.

python -m tests.mutations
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


MUTATIONS = {
    "the pool's transpose does not pool": Mutation(
        "rules/transpose.py",
        "return pool_p.bind(*cotangents, reduction=SUM, **params)",
        "return [jax.lax.broadcast_in_dim(cotangents[0], parts[0].aval.shape, "
        "[a for a in range(parts[0].aval.ndim) if a not in params['axes']])]",
        "core/test_transformations.py",
    ),
    "dead-code elimination drops the tags": Mutation(
        "rules/dce.py",
        "    params = eqn.params | {",
        "    unmapped = core.Literal(False, eqn.invars[0].aval.update(shape=()))\n"
        "    eqn = eqn.replace(invars=[unmapped] * NUM_TAGS + eqn.invars[NUM_TAGS:])\n"
        "    params = eqn.params | {",
        "core/test_transformations.py",
    ),
    "a linear call loses its tags": Mutation(
        "rules/jvp.py",
        "*as_residuals(Tags(*tags))",
        "*[False] * NUM_TAGS",
        "core/test_transformations.py",
    ),
    "an ensemble is taken for the batch": Mutation(
        "primitives/axes.py",
        "inputs_mapped and not layer_mapped",
        "inputs_mapped",
        "core/test_which_axis.py",
    ),
    "state has a gradient": Mutation(
        "rules/jvp.py",
        "list(map(zero_tangent, primals))",
        "list(tangents)",
        "core/test_fields_and_modes.py",
    ),
    "each chunk counts its examples from zero": Mutation(
        "interpreters/indices.py",
        "return jnp.arange(group.size, dtype=np.int32)",
        "return jnp.arange(group.size, dtype=np.int32) % 3",
        "chunks/test_chunks_equal_the_whole_batch.py",
    ),
    "the remainder starts one row early": Mutation(
        "interpreters/loop_lowering.py",
        "start = index * chunking.chunk_size",
        "start = index * chunking.chunk_size - (size != chunking.chunk_size)",
        "chunks/test_chunks_equal_the_whole_batch.py",
    ),
    "a chunk's moments weigh as much as all before": Mutation(
        "interpreters/loop_lowering.py",
        "    pairs = list(zip(old, new, strict=True))\n",
        "    pairs = list(zip(old, new, strict=True))\n"
        "    if len(pairs) == 3:\n"
        "        pairs[0] = ((old[0] + new[0]) / 2,) * 2\n",
        "chunks/test_chunked_layers.py",
    ),
    "results come in the order of the kinds": Mutation(
        "interpreters/rows.py",
        "np.argsort(np.concatenate(positions))",
        "np.arange(sum(map(len, positions)))",
        "objects/test_mapping_over_objects.py",
    ),
    "keys count the objects kind by kind": Mutation(
        "interpreters/indices.py",
        "return group.positions.astype(np.int32)",
        "return np.arange(group.size, dtype=np.int32) + int(group.positions[0])",
        "objects/test_pooling_across_kinds.py",
    ),
    "an outer batch axis cannot join the chunks' totals": Mutation(
        "interpreters/runner.py",
        "if node.spans is None:",
        "if True:",
        "chunks/test_chunks_equal_the_whole_batch.py",
    ),
}


def first_failure(mutation):
    """The first test that fails on the mutated source, or None."""
    with tempfile.TemporaryDirectory() as folder:
        for name in "jaxcau", "tests":
            shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("*.pyc"))
        for name in "conftest.py", "pyproject.toml":
            shutil.copy(ROOT / name, folder)
        path = Path(folder, "jaxcau", mutation.source)
        text = path.read_text(encoding="utf-8")
        assert text.count(mutation.old) == 1, f"{mutation.source} has changed. Update the mutation."
        path.write_text(text.replace(mutation.old, mutation.new), encoding="utf-8")
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", f"tests/{mutation.tests}"]
        output = subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout
    return next((line for line in output.splitlines() if line.startswith("FAILED")), None)


def main():
    failures = []
    for name, mutation in MUTATIONS.items():
        failures.append(first_failure(mutation))
        print(f"{name}\n  {failures[-1] or 'NO TEST FAILED'}", flush=True)
    return None in failures


if __name__ == "__main__":
    sys.exit(main())
