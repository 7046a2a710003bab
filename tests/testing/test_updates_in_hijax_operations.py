"""`check_layer` follows updates into `lax.custom_root`, a hijax operation from JAX 0.12."""

import jax.numpy as jnp
import pytest
from jax import lax

import jaxcau
from jaxcau.testing import CHECKS, LayerCheckError, check_layer

OTHER_CHECKS = set(CHECKS) - {"child_updates"}


class Counter(jaxcau.Layer):
    count: int = jaxcau.state(default=0.0)

    def _call_and_update(self, x):
        return x, self.replace(count=self.count + 1)


class Solver(jaxcau.Layer):
    counter: Counter
    fate: str

    def _call_and_update(self, x):
        def solve(f, guess):
            root, counter = self.counter.call_and_update(x)
            return root, self.counter if self.fate == "dropped inside" else counter

        root, counter = lax.custom_root(lambda y: y - x, x, solve, lambda g, y: y, has_aux=True)
        return root, self if self.fate == "dropped outside" else self.replace(counter=counter)


@pytest.mark.parametrize("fate", ["dropped inside", "dropped outside"])
def test_a_dropped_update_is_found(fate):
    with pytest.raises(LayerCheckError, match=r"drops an update of Counter\.count"):
        check_layer(Solver(Counter(), fate), jnp.ones(()), skip=OTHER_CHECKS)


def test_a_kept_update_passes():
    outcomes = check_layer(Solver(Counter(), "kept"), jnp.ones(()), skip=OTHER_CHECKS)
    assert outcomes["child_updates"] == "passed"
