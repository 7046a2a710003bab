"""Short runs of the examples of `chunked(f, "auto")`."""

import re

import jax
import numpy as np
import pytest
from checkpoints import small_llama, small_resnet
from helpers import assert_close

from examples import inversion, large_image, long_context, resnet


def printed_mebibytes(capsys):
    return [float(n) for n in re.findall(r": ([\d.]+) MiB", capsys.readouterr().out)]


@pytest.mark.slow
def test_the_misfit_of_the_inversion_falls(capsys):
    misfits = inversion.main(n=24, steps=400, updates=12, memory="1MiB")
    whole, fitted = printed_mebibytes(capsys)
    assert fitted <= 1 < whole / 3
    assert misfits[-1] < misfits[0] / 3


def test_an_unstable_simulation_is_refused():
    with pytest.raises(ValueError, match=r"unstable in 100 steps\. Take 204 or more"):
        inversion.main(steps=100)


@pytest.mark.slow
def test_the_loss_on_a_long_context_falls(monkeypatch, capsys, tmp_path):
    weights, text = long_context.stacked(small_llama()), "So it goes. " * 100
    (tmp_path / "text").write_text(text)
    monkeypatch.setattr(long_context, "download", lambda: (weights, lambda s: list(s.encode())))
    losses = long_context.main(str(tmp_path / "text"), tokens=701, memory="8MiB")
    whole, fitted = printed_mebibytes(capsys)
    assert fitted <= 8 < whole / 3
    assert_close(losses[0], jax.jit(long_context.loss)(weights, np.array([*text.encode()][:701])))
    assert losses[2] < losses[1] < losses[0]


@pytest.mark.slow
def test_the_gradient_of_a_large_image(monkeypatch, capsys, tmp_path):
    shapes = jax.eval_shape(lambda: resnet.ResNet18(5, width=4, key=jax.random.key(0)))
    model = resnet.with_torch_weights(shapes, small_resnet(width=4))
    monkeypatch.setattr(resnet, "pretrained", lambda: model)
    monkeypatch.setattr(resnet, "download_class_names", lambda: "abcde")
    slopes = large_image.main(side=768, memory="12MiB", output=str(tmp_path / "map.png"))
    whole, fitted = printed_mebibytes(capsys)
    assert fitted <= 12 < whole
    image = resnet.preprocess(resnet.load_photograph(), 768)
    expected, _ = jax.jit(jax.grad(large_image.confidence, has_aux=True))(image, model.eval())
    # Rounding may tip a few ReLUs, so single pixels can differ.
    assert np.linalg.norm(slopes - expected) < 1e-2 * np.linalg.norm(expected)
    assert resnet.load_photograph(tmp_path / "map.png").size == (768, 768)
