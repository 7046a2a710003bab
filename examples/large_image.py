"""The gradient of ResNet-18 in the pixels of one image of 16 megapixels.

It shows which pixels speak for the likeliest class. The network and its public weights are those of
`examples/resnet.py`, unchanged. One line, in `main`, cuts the image into overlapping strips.
"""

import argparse

import jax
import numpy as np
from jax import Array

import jaxcau
from examples import resnet


def confidence(image: Array, model: resnet.ResNet18) -> tuple[Array, Array]:
    """The log-probability of the likeliest class, and that class."""
    logits = model(image)
    return jax.nn.log_softmax(logits).max(), logits.argmax()


def main(
    path: str | None = None, side: int = 4096, memory: str = "1GiB", output: str | None = None
) -> Array:
    """Return the gradient, for the photograph scaled to a square of `side` pixels."""
    model, image = resnet.pretrained().eval(), resnet.preprocess(resnet.load_photograph(path), side)
    gradient = jax.value_and_grad(confidence, has_aux=True)

    fitted = jaxcau.chunked(gradient, "auto", memory_limit=memory)

    for name, function in ("whole", gradient), (f"under a limit of {memory}", fitted):
        compiled = jax.jit(function).lower(image, model).compile()
        size = compiled.memory_analysis().temp_size_in_bytes / 2**20
        print(f"Temporary memory for {side} × {side} pixels, {name}: {size:,.0f} MiB", flush=True)
    (log_probability, label), slopes = compiled(image, model)
    strength = np.linalg.norm(slopes, axis=-1)
    row, column = np.unravel_index(strength.argmax(), strength.shape)
    print(f"{np.exp(log_probability):.1%} {resnet.download_class_names()[label]}")
    print(f"The pixel that matters most is in row {row}, column {column}.")
    if output:
        from PIL import Image

        brightness = np.minimum(strength / np.quantile(strength, 0.99), 1)
        Image.fromarray((255 * brightness).astype(np.uint8)).save(output)
    return slopes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="a photograph; by default one of scikit-learn's")
    parser.add_argument("--side", type=int, default=4096)
    parser.add_argument("--memory", default="1GiB")
    parser.add_argument("--output", help="a picture to write, of the gradient's size at each pixel")
    main(**vars(parser.parse_args()))
