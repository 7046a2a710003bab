"""Each check of `check_layer` finds the fault that it is for, and says where it is."""

import re

import broken_layers as broken
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from broken_layers import Counter, Parent, Scaled, Total
from jax import lax

import jaxcau
from jaxcau import nn
from jaxcau.testing import CHECKS, LayerCheckError, check_layer

X = np.array([1.0, 2.0], np.float32)


def all_but(*names):
    return [name for name in CHECKS if name not in names]


def failure_of(check, layer, *example):
    with pytest.raises(LayerCheckError) as caught:
        check_layer(layer, *(example or [X]), skip=all_but(check))
    assert list(caught.value.failures) == [check]
    return caught.value.failures[check]


def test_pooling_by_a_vmap_rule_breaks_nesting_and_ensembles():
    with pytest.raises(LayerCheckError) as caught:
        check_layer(Scaled(broken.center_by_rule, X), X, skip="shares")
    failures, rows = caught.value.failures, caught.value.inputs["args[0]"]
    assert list(failures) == ["nested", "ensemble"]
    assert "for member 0 of an ensemble inside the batch" in failures["ensemble"]

    # The numbers in the report are those of the input that it gives.
    pattern = r"output at \[0, 0\] is (\S+) .*, but (\S+) under one vmap"
    numbers = list(map(float, re.match(pattern, failures["nested"]).groups()))
    expected = rows[0, 0] - rows[:3, 0].mean(), rows[0, 0] - rows[:, 0].mean()
    np.testing.assert_allclose(numbers, expected, atol=1e-5)
    assert re.match(
        r"(?s)Scaled fails nested, ensemble\.\nnested: A batch on two axes must.*"
        rf"batch of 6.*args\[0\] = \[\[{str(rows[0, 0])[:4]}",
        str(caught.value),
    )


def test_chunked():
    """A callback that claims to map over a leading axis, and pools over it."""

    def center(x):
        return jax.pure_callback(lambda xs: xs - xs.mean(0), x, x, vmap_method="expand_dims")

    with pytest.raises(LayerCheckError) as caught:
        check_layer(Scaled(lambda x: center(jax.lax.stop_gradient(x)), X), X)
    assert "in chunks of 4" in caught.value.failures["chunked"]


def test_shares():
    message = failure_of("shares", Scaled(broken.pooled_by_rule, X))
    assert re.match(r"the gradient for .* from vmap\(grad\), but .* from grad\(vmap\)", message)


@pytest.mark.parametrize("function", [broken.sine_with_a_slip, lax.stop_gradient])
def test_finite_differences(function):
    message = failure_of("finite_differences", Scaled(function, X))
    assert re.match(r'Along a random direction in layer\.scale.*skip="finite_diff', message)


def test_finite_differences_for_a_layer_that_cannot_run_in_float64():
    def narrow(function):
        return Scaled(lambda x: lax.mul(function(x), np.ones(2, np.float32)), X)

    for function in broken.sine_with_a_slip, lax.stop_gradient:
        assert "layer.scale" in failure_of("finite_differences", narrow(function))
    outcomes = check_layer(narrow(jnp.sin), X, skip=all_but("finite_differences"))
    assert outcomes["finite_differences"] == "passed"


@pytest.mark.parametrize("features", [2, 6])
def test_hooks_that_disagree_on_shapes(features):
    message = failure_of("hooks", nn.Sequential(broken.HooksDisagree()), np.ones(features))
    assert re.search(r"HooksDisagree\._call_and_update_batched returned .* was expected", message)


def test_state_that_is_not_pooled_stops_the_other_checks():
    with pytest.raises(LayerCheckError, match=r"(?s)Unpooled\.last went in.*not run") as caught:
        check_layer(broken.Unpooled(X), X)
    assert list(caught.value.failures) == ["batch"]
    assert isinstance(caught.value.__cause__, ValueError)


def test_a_nan_gradient_behind_a_finite_output():
    layer = Scaled(lambda x: jnp.where(x > 0, x, jnp.sqrt(-x)), X)
    assert re.match(r"the gradient for args\[0\] at \[0, 0\] is NaN", failure_of("batch", layer))


DROPS = {
    "ignored": lambda child, x: (child.call_and_update(x)[0], child),
    "call": lambda child, x: (child.call(x), child),
    "function": lambda child, x: (child(x), child),
    "first_of_two": lambda child, x: child.call_and_update(child.call(x)),
    "second_of_two": lambda child, x: (child.update(x).call(x), child.update(x)),
    "jit": lambda child, x: (jax.jit(child.call_and_update)(x)[0], child),
}


@pytest.mark.parametrize("use", DROPS)
@pytest.mark.parametrize(("child", "field"), [(Counter(), "calls"), (Total(X), "total")])
def test_a_dropped_update(use, child, field):
    message = failure_of("child_updates", nn.Sequential(Parent(DROPS[use], child)))
    site = r"Parent\._call_and_update \(.*broken_layers\.py, line \d+\)"
    assert re.match(rf"{site} drops an update of {type(child).__name__}\.{field}\.", message)


def test_an_update_that_only_the_batched_hook_drops():
    layer = broken.ForgetsWhenBatched(lambda child, x: child.call_and_update(x), Counter())
    message = failure_of("child_updates", layer)
    assert re.match(r"ForgetsWhenBatched\._call_and_update_batched .* Counter\.calls", message)


def test_a_scan_may_drop_its_last_carry_but_not_its_state():
    forget = lambda child, x: (broken.over_time(child, x)[0], child)
    assert "Counter.calls" in failure_of("child_updates", Parent(forget, Counter()))
    for layer in Parent(forget, Total(X)), Parent(broken.over_time, Counter()):
        assert check_layer(layer, X, skip=all_but("child_updates"))["child_updates"] == "passed"


def test_the_tolerance_decides_what_is_rounding():
    layer = Scaled(lambda x: x + 0.01 * broken.center_by_rule(x), X)
    assert "entries differ" in failure_of("nested", layer)
    assert check_layer(layer, X, skip=all_but("nested"), tolerance=0.1)["nested"] == "passed"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: check_layer(jnp.sin, X), TypeError, "takes a jaxcau.Layer"),
        (
            lambda: check_layer(Counter(), X, skip="chunks"),
            ValueError,
            "no check 'chunks'.*chunked",
        ),
        (lambda: check_layer(Counter(), X, tolerance=0), ValueError, "tolerance must be"),
        (lambda: check_layer(Counter()), ValueError, "needs an example"),
        (lambda: check_layer(Counter(), X, batched=True), ValueError, r"at least 4.*\(2,\)"),
        (lambda: check_layer(nn.BatchNorm(3), X), ValueError, "could not call the layer on one"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_kit_comes_with_the_package():
    assert jaxcau.testing.check_layer is check_layer
