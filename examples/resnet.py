"""Classify a photograph with ResNet-18 and weights that were trained in PyTorch.

The first run downloads timm/resnet18.a1_in1k (47 MB) from Hugging Face. Building the network needs
only jaxcau, so the other packages are imported where they are used.
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

import jaxcau
from jaxcau import nn

WEIGHTS_REPO = "timm/resnet18.a1_in1k"
# The repository of the weights has no class names. This one has, for the same 1,000 classes.
NAMES_REPO = "microsoft/resnet-50"
# The preprocessing that the weights' config.json asks for.
CROP_FRACTION = 0.95
PIXEL_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
PIXEL_STD = np.array([0.229, 0.224, 0.225], np.float32)


# The network. Fields have PyTorch's names, so that a leaf's path is its name in a checkpoint.


def _conv(in_features: int, out_features: int, size: int, stride: int, key: jax.Array) -> nn.Conv:
    # With a stride, "SAME" pads one side more than the other, and PyTorch does not.
    return nn.Conv(
        in_features, out_features, size, stride=stride, padding=size // 2, use_bias=False, key=key
    )


def _norm(features: int) -> nn.BatchNorm:
    return nn.BatchNorm(features, unbiased=True)


class BasicBlock(jaxcau.Layer):
    """Two 3×3 convolutions, added to the input or to a projection of it."""

    conv1: nn.Conv
    bn1: nn.BatchNorm
    conv2: nn.Conv
    bn2: nn.BatchNorm
    downsample: nn.Sequential

    def __init__(self, in_features: int, features: int, stride: int, *, key: jax.Array) -> None:
        keys = jax.random.split(key, 3)
        self.conv1, self.bn1 = _conv(in_features, features, 3, stride, keys[0]), _norm(features)
        self.conv2, self.bn2 = _conv(features, features, 3, 1, keys[1]), _norm(features)
        self.downsample = (
            nn.Sequential()
            if stride == 1 and in_features == features
            else nn.Sequential(_conv(in_features, features, 1, stride, keys[2]), _norm(features))
        )

    def _call_and_update(self, x: jax.Array) -> tuple[jax.Array, Self]:
        y, bn1 = self.bn1.call_and_update(self.conv1(x))
        y, bn2 = self.bn2.call_and_update(self.conv2(jax.nn.relu(y)))
        shortcut, downsample = self.downsample.call_and_update(x)
        return jax.nn.relu(y + shortcut), self.replace(bn1=bn1, bn2=bn2, downsample=downsample)


class ResNet18(jaxcau.Layer):
    """A map from one image of shape (height, width, 3) to its logits.

    Args:
        small_images: Begin with a 3×3 convolution of stride 1 and no pooling, as is usual for 32×32
            images, in place of the stem that shrinks each side by four.
        width: The features of the first stage. Each later stage doubles them.
    """

    conv1: nn.Conv
    bn1: nn.BatchNorm
    maxpool: nn.MaxPool | None
    layer1: nn.Sequential
    layer2: nn.Sequential
    layer3: nn.Sequential
    layer4: nn.Sequential
    fc: nn.Linear

    def __init__(
        self,
        num_classes: int = 1000,
        *,
        key: jax.Array,
        small_images: bool = False,
        width: int = 64,
    ) -> None:
        keys = iter(jax.random.split(key, 10))

        def stage(in_features: int, features: int, stride: int) -> nn.Sequential:
            return nn.Sequential(
                BasicBlock(in_features, features, stride, key=next(keys)),
                BasicBlock(features, features, 1, key=next(keys)),
            )

        size, stride = (3, 1) if small_images else (7, 2)
        self.conv1, self.bn1 = _conv(3, width, size, stride, next(keys)), _norm(width)
        self.maxpool = None if small_images else nn.MaxPool(3, stride=2, padding=1)
        self.layer1 = stage(width, width, 1)
        self.layer2 = stage(width, 2 * width, 2)
        self.layer3 = stage(2 * width, 4 * width, 2)
        self.layer4 = stage(4 * width, 8 * width, 2)
        self.fc = nn.Linear(8 * width, num_classes, key=next(keys))

    def _call_and_update(self, image: jax.Array) -> tuple[jax.Array, Self]:
        x, bn1 = self.bn1.call_and_update(self.conv1(image))
        x = jax.nn.relu(x)
        x = x if self.maxpool is None else self.maxpool(x)
        stages = {}
        for name in "layer1", "layer2", "layer3", "layer4":
            x, stages[name] = getattr(self, name).call_and_update(x)
        return self.fc(x.mean((0, 1))), self.replace(bn1=bn1, **stages)


# PyTorch's checkpoints

_TORCH_NAMES = {"scale": "weight", "mean": "running_mean", "var": "running_var"}
# PyTorch's weights are (out, in) and (out, in, height, width).
_FROM_TORCH_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}


def torch_name(path: tuple[Any, ...]) -> str:
    """The name in PyTorch's state dict of the leaf at `path`."""
    parts = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
    return ".".join(_TORCH_NAMES.get(part, part) for part in parts if part != "layers")


def with_torch_weights(model: ResNet18, tensors: Mapping[str, np.ndarray]) -> ResNet18:
    """`model` with every parameter and statistic taken from a PyTorch state dict."""
    names = {torch_name(path) for path, _ in jax.tree.leaves_with_path(model)}
    given = {name for name in tensors if not name.endswith("num_batches_tracked")}
    if names != given:
        raise ValueError(
            f"The checkpoint is for another architecture. It lacks {sorted(names - given)} and "
            f"has no use for {sorted(given - names)}."
        )

    def convert(path: tuple[Any, ...], leaf: jax.Array) -> jax.Array:
        tensor = tensors[torch_name(path)]
        tensor = tensor.transpose(_FROM_TORCH_AXES.get(tensor.ndim))
        if tensor.shape != leaf.shape:
            raise ValueError(
                f"{torch_name(path)} has shape {tensor.shape} in the checkpoint, but {leaf.shape} "
                "in the model. Build it with the checkpoint's num_classes, stem and width."
            )
        return jnp.asarray(tensor, leaf.dtype)

    return jax.tree.map_with_path(convert, model)


def download_weights() -> dict[str, np.ndarray]:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(WEIGHTS_REPO, "model.safetensors"))


def download_class_names() -> list[str]:
    from huggingface_hub import hf_hub_download

    config = json.loads(Path(hf_hub_download(NAMES_REPO, "config.json")).read_bytes())
    return [config["id2label"][str(index)].split(",")[0] for index in range(1000)]


def pretrained() -> ResNet18:
    """The network trained on ImageNet, in training mode like any new layer."""
    shapes = jax.eval_shape(lambda: ResNet18(key=jax.random.key(0)))
    return with_torch_weights(shapes, download_weights())


# Photographs


def load_photograph(path: str | None = None, sample: str = "china.jpg") -> Any:
    """The picture at `path`, or else one of scikit-learn's two, as an upright RGB Pillow image."""
    from PIL import Image, ImageOps

    if path is None:
        from sklearn.datasets import load_sample_image

        return Image.fromarray(load_sample_image(sample))
    with Image.open(path) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


def preprocess(photograph: Any, size: int = 224) -> np.ndarray:
    """The central square, of shape (size, size, 3), normalised as in training."""
    from PIL import Image

    side = CROP_FRACTION * min(photograph.size)
    left, top = ((length - side) / 2 for length in photograph.size)
    box = left, top, left + side, top + side
    square = photograph.resize((size, size), Image.Resampling.BICUBIC, box)
    return (np.asarray(square, np.float32) / 255 - PIXEL_MEAN) / PIXEL_STD


def main(path: str | None = None, sample: str = "china.jpg") -> None:
    """Print the five likeliest classes."""
    image = preprocess(load_photograph(path, sample))
    logits = jax.jit(ResNet18.call)(pretrained().eval(), image)
    names = download_class_names()
    for probability, index in zip(*jax.lax.top_k(jax.nn.softmax(logits), 5), strict=True):
        print(f"{probability:6.1%}  {names[index]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="a photograph; by default one of scikit-learn's")
    parser.add_argument("--sample", choices=["china.jpg", "flower.jpg"], default="china.jpg")
    main(**vars(parser.parse_args()))
