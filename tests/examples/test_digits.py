"""The digits example learns. A narrow network and few epochs keep this short."""

import pytest

from examples import digits


@pytest.mark.slow
def test_a_short_run_classifies_held_out_digits(capsys):
    accuracy = digits.main(epochs=4, width=6)
    assert accuracy > 0.85
    assert f"360 held-out images: {accuracy:.1%}" in capsys.readouterr().out
