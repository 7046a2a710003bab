"""The checks that compare one way to batch with another. A report quotes each docstring."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxcau
from jaxcau.testing import samples
from jaxcau.testing.child_updates import has_batched_hook, layers_in
from jaxcau.testing.comparing import NotApplicable, Violation, compare, entry, groups_of, to_numpy
from jaxcau.testing.subject import Arrays, Call, Result, Subject, evaluate, over_batch


def check_hooks(subject: Subject) -> None:
    """A batched hook must return what the layer does for one example, with a leading axis."""
    if not any(has_batched_hook(type(layer)) for layer in layers_in(subject.layer)):
        raise NotApplicable
    # jaxcau compares the types once the batch is final, which is when the call is lowered. Two
    # sizes, since one of them may happen to equal a number of features.
    for size in subject.size, subject.size - 1:
        call = jax.jit(over_batch(subject.call))
        call.lower(subject.params, subject.state, subject.example_types(size))


def check_batch(subject: Subject) -> None:
    """Under vmap and grad the layer must run, keep its state shared, and give no NaN."""
    for group in groups_of(subject.expected):
        for name, values in group.items():
            for index in np.argwhere(np.isnan(values)):
                raise Violation(
                    f"{entry(name, index)} is NaN. If this input is not valid for the layer, give "
                    "a batch of your own with batched=True."
                )


def check_nested(subject: Subject) -> None:
    """A batch on two axes must give what the flat batch gives."""
    shape = 2, subject.size // 2

    def nested(params: Arrays, state: Arrays, batch: Arrays) -> tuple[Arrays, Arrays]:
        grid = {name: x.reshape(*shape, *x.shape[1:]) for name, x in batch.items()}
        call = over_batch(over_batch(subject.call), axis_name=jaxcau.BATCH)
        per_example, shared = call(params, state, grid)
        return {
            name: y.reshape(subject.size, *y.shape[2:]) for name, y in per_example.items()
        }, shared

    _compare_with_flat(subject, nested, f"as a batch of shape {shape}")


def check_chunked(subject: Subject) -> None:
    """A batch in chunks must give what the whole batch gives."""
    # Several chunks and a remainder.
    size = next((n for n in range(subject.size // 2, subject.size) if subject.size % n), 1)
    chunked = over_batch(subject.call, jaxcau.vmap_chunked, chunk_size=size)
    _compare_with_flat(subject, chunked, f"in chunks of {size}")


def _compare_with_flat(subject: Subject, call: Call, how: str) -> None:
    run = jax.jit(functools.partial(evaluate, call))
    result = run(subject.params, subject.state, subject.batch, subject.weights)
    compare(result, subject.expected, subject.tolerance, how, "under one vmap")


def check_ensemble(subject: Subject) -> None:
    """A vmap over members, outside or inside the batch, must give what a loop over them gives."""
    first = subject.params, subject.state, subject.batch
    if not jax.tree.leaves(first[:2]):
        raise NotApplicable
    second = jax.tree.map(
        functools.partial(samples.shrunk, np.random.default_rng(1), least=0.5), first
    )
    looped = subject.expected, subject.flat(*second, subject.weights)

    def run(call: Call, members: list[tuple[Arrays, Arrays, Arrays]], weights: Arrays) -> Result:
        params, state, batch = jax.tree.map(lambda *xs: jnp.stack(xs), *members)
        return evaluate(call, params, state, batch, weights)

    ensembles = {
        "outside": jax.vmap(over_batch(subject.call)),
        "inside": jax.vmap(jax.vmap(subject.call), (None, None, 1), (1, None)),
    }
    weights = {name: w[None] for name, w in subject.weights.items()}
    for place, call in ensembles.items():
        results = jax.tree.map(
            to_numpy, jax.jit(functools.partial(run, call))([first, second], weights)
        )
        for member, expected in enumerate(looped):
            result = jax.tree.map(lambda x, member=member: np.asarray(x[member]), results)
            how = f"for member {member} of an ensemble {place} the batch"
            compare(result, expected, subject.tolerance, how, "for that member alone")


def check_shares(subject: Subject) -> None:
    """The examples' shares, from vmap of grad, must sum to grad of vmap."""
    if not (subject.weights and subject.expected.gradients):
        raise NotApplicable
    share = functools.partial(evaluate, subject.call)
    run = jax.jit(jax.vmap(share, (None, None, 0, 0), Result(0, None, 0)))  # type: ignore[arg-type]
    result = run(subject.params, subject.state, subject.batch, subject.weights)
    totals = {name: to_numpy(result.gradients[name]).sum(0) for name in subject.params}
    result = result._replace(gradients=result.gradients | totals)
    compare(result, subject.expected, subject.tolerance, "from vmap(grad)", "from grad(vmap)")
