"""Check the pretrained ResNet-18 against PyTorch: `python -m examples.resnet_vs_pytorch`.

Compares the logits in evaluation mode, and the logits and running statistics of one training-mode
step, under `vmap` and in chunks. Exits with an error if any differs by more than 1e-3.
"""

import argparse
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import functional

import jaxcau
from examples import resnet

TOLERANCE = 1e-3
Arrays = dict[str, np.ndarray]


@torch.no_grad()
def run_pytorch(
    weights: Mapping[str, np.ndarray], images: np.ndarray, *, training: bool
) -> tuple[np.ndarray, Arrays]:
    """The logits, and the running statistics afterwards."""
    tensors = {name: torch.tensor(value) for name, value in weights.items()}

    def conv_norm(x: torch.Tensor, conv: str, norm: str, stride: int = 1) -> torch.Tensor:
        kernel = tensors[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = (tensors[f"{norm}.{n}"] for n in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(x, *parts, training=training)  # Updates them in place.

    x = conv_norm(torch.tensor(images).permute(0, 3, 1, 2).contiguous(), "conv1", "bn1", 2)
    x = functional.max_pool2d(x.relu(), 3, stride=2, padding=1)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in tensors
        y = conv_norm(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1)
        y = conv_norm(y.relu(), f"{block}.conv2", f"{block}.bn2")
        if shrinks:
            x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = (x + y).relu()
    logits = functional.linear(x.mean((2, 3)), tensors["fc.weight"], tensors["fc.bias"])
    return logits.numpy(), {n: tensor.numpy() for n, tensor in tensors.items() if "running" in n}


def run_jaxcau(
    model: resnet.ResNet18, images: np.ndarray, vmap: Callable[..., Any]
) -> tuple[np.ndarray, Arrays]:
    """The logits, and all arrays of the model afterwards, by PyTorch's names."""
    step = jax.jit(lambda model, images: vmap(model.call_and_update, out_axes=(0, None))(images))
    with jax.default_matmul_precision("highest"):  # A GPU would otherwise round to TF32.
        logits, model = step(model, images)
    leaves = jax.tree.leaves_with_path(model)
    return np.asarray(logits), {resnet.torch_name(path): np.asarray(leaf) for path, leaf in leaves}


def sample_batch() -> np.ndarray:
    """Eight images: two photographs, each whole and in three parts."""
    images = []
    for sample in "china.jpg", "flower.jpg":
        photograph = resnet.load_photograph(sample=sample)
        parts = [photograph.crop((left, 60, left + 300, 360)) for left in (0, 170, 340)]
        images += [resnet.preprocess(picture) for picture in (photograph, *parts)]
    return np.stack(images)


def largest_difference(actual: Mapping[str, np.ndarray], expected: Arrays) -> float:
    return float(np.max([np.abs(actual[name] - expected[name]).max() for name in expected]))


def main(chunk_size: int = 3) -> None:
    weights, model, images = resnet.download_weights(), resnet.pretrained(), sample_batch()
    references = {flag: run_pytorch(weights, images, training=flag) for flag in (False, True)}
    moved = largest_difference(weights, references[True][1])
    print(f"PyTorch {torch.__version__}, JAX {jax.__version__}, {len(images)} images.")
    print(f"In PyTorch a training-mode step moves the running statistics by up to {moved:.2g}.\n")

    chunked = functools.partial(jaxcau.vmap_chunked, chunk_size=chunk_size)
    differences = []
    print(f"{'Largest difference':<28}{'logits':>10}{'statistics':>12}")
    for training, (expected_logits, expected_statistics) in references.items():
        for label, vmap in ("vmap", jax.vmap), (f"chunks of {chunk_size}", chunked):
            logits, arrays = run_jaxcau(jaxcau.set_training(model, training), images, vmap)
            row = (
                np.abs(logits - expected_logits).max(),
                largest_difference(arrays, expected_statistics),
            )
            label = f"{'training' if training else 'evaluation'}, {label}"
            print(f"{label:<28}{row[0]:>10.1e}{row[1]:>12.1e}")
            differences += row
    if not np.max(differences) <= TOLERANCE:
        sys.exit(f"The results differ from PyTorch's by more than {TOLERANCE}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chunk-size", type=int, default=3)
    main(**vars(parser.parse_args()))
