"""ResNet-18 and its loader, on a narrow random checkpoint in PyTorch's layout."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import small_resnet
from helpers import assert_close, normal
from jax import lax
from PIL import Image

import jaxcau
from examples import resnet


def shapes(*args, **options):
    return jax.eval_shape(lambda: resnet.ResNet18(*args, key=jax.random.key(0), **options))


def reference(tensors, images):
    """A training-mode step on the whole batch, channels first, by PyTorch's formulas."""
    statistics = {}

    def conv_norm(x, conv, norm, stride=1):
        kernel = tensors[f"{conv}.weight"]
        x = lax.conv(x, kernel, (stride, stride), [(kernel.shape[-1] // 2,) * 2] * 2)
        x = x.swapaxes(1, 3)
        for name, new in ("mean", x.mean((0, 1, 2))), ("var", x.var((0, 1, 2), ddof=1)):
            name = f"{norm}.running_{name}"
            statistics[name] = 0.9 * tensors[name] + 0.1 * new
        x = (x - x.mean((0, 1, 2))) / jnp.sqrt(x.var((0, 1, 2)) + 1e-5)
        return (x * tensors[f"{norm}.weight"] + tensors[f"{norm}.bias"]).swapaxes(1, 3)

    x = jax.nn.relu(conv_norm(images.transpose(0, 3, 1, 2), "conv1", "bn1", 2))
    padding = (0, 0), (0, 0), (1, 1), (1, 1)
    x = lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), padding)
    for stage, index in np.ndindex(4, 2):
        block, stride = f"layer{stage + 1}.{index}", 2 if stage and not index else 1
        y = jax.nn.relu(conv_norm(x, f"{block}.conv1", f"{block}.bn1", stride))
        if stride == 2:
            x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = jax.nn.relu(x + conv_norm(y, f"{block}.conv2", f"{block}.bn2"))
    return x.mean((2, 3)) @ tensors["fc.weight"].T + tensors["fc.bias"], statistics


def test_a_training_step_of_a_loaded_network():
    tensors, images = small_resnet(), normal(0, 4, 64, 48, 3)
    model = resnet.with_torch_weights(shapes(5, width=2), tensors)
    step = jax.jit(lambda model, xs: jax.vmap(model.call_and_update, out_axes=(0, None))(xs))
    logits, model = step(model, images)
    arrays = {resnet.torch_name(path): leaf for path, leaf in jax.tree.leaves_with_path(model)}
    statistics = {name: leaf for name, leaf in arrays.items() if "running" in name}
    assert_close((logits, statistics), jax.jit(reference)(tensors, images))


@pytest.mark.parametrize(
    ("num_classes", "small_images", "count"), [(1000, False, 11_689_512), (10, True, 11_173_962)]
)
def test_the_usual_number_of_parameters(num_classes, small_images, count):
    model = shapes(num_classes, small_images=small_images)
    params, _ = jaxcau.split(jax.tree.map(lambda s: np.empty(s.shape, s.dtype), model))
    assert sum(leaf.size for leaf in jax.tree.leaves(params)) == count
    assert (model.maxpool is None) == (model.conv1.stride == (1, 1)) == small_images


def test_a_checkpoint_that_does_not_fit_is_refused():
    model, tensors = shapes(5, width=2), small_resnet()
    tensors["head.bias"] = tensors.pop("fc.bias")
    with pytest.raises(ValueError, match=r"lacks \['fc.bias'\] and has no use for \['head.bias'\]"):
        resnet.with_torch_weights(model, tensors)
    with pytest.raises(ValueError, match=r"fc.weight has shape \(16, 6\) in the checkpoint"):
        resnet.with_torch_weights(model, small_resnet(num_classes=6))


def test_a_photograph_is_cropped_to_its_centre_and_normalised(tmp_path):
    pixels = np.zeros((100, 300), np.uint8)
    pixels[:, 100:200] = 255
    Image.fromarray(pixels).save(tmp_path / "grey.png")
    image = resnet.preprocess(resnet.load_photograph(tmp_path / "grey.png"))
    assert_close(image, np.tile((1 - resnet.PIXEL_MEAN) / resnet.PIXEL_STD, (224, 224, 1)))
