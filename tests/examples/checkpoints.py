"""Small random weights in the layouts of the public ones, so that no test downloads any."""

import numpy as np


def small_resnet(width=2, num_classes=5):
    rng, tensors = np.random.default_rng(0), {}

    def add(conv, norm, in_features, features, size):
        shape = features, in_features, size, size
        tensors[f"{conv}.weight"] = rng.normal(size=shape) / np.sqrt(in_features * size**2)
        for name in "weight", "bias", "running_mean", "running_var":
            tensors[f"{norm}.{name}"] = rng.uniform(0.1 if "mean" in name else 0.5, 1, features)
        tensors[f"{norm}.num_batches_tracked"] = np.array(7)

    add("conv1", "bn1", 3, width, 7)
    previous = width
    for stage, index in np.ndindex(4, 2):
        block, features = f"layer{stage + 1}.{index}", width * 2**stage
        add(f"{block}.conv1", f"{block}.bn1", previous, features, 3)
        add(f"{block}.conv2", f"{block}.bn2", features, features, 3)
        if previous != features:
            add(f"{block}.downsample.0", f"{block}.downsample.1", previous, features, 1)
        previous = features
    tensors["fc.weight"] = rng.normal(size=(num_classes, previous))
    tensors["fc.bias"] = rng.normal(size=num_classes)
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


def small_llama(width=128, hidden=96, words=128, depth=2):
    rng = np.random.default_rng(0)
    shapes = {"embed_tokens": (words, width), "norm": (width,)}
    layer = {f"self_attn.{n}_proj": (width if n in "qo" else 64, width) for n in "qkvo"}
    layer |= {f"mlp.{n}_proj": (hidden, width) for n in ("gate", "up")}
    layer |= {"mlp.down_proj": (width, hidden)}
    layer |= {f"{n}_layernorm": (width,) for n in ("input", "post_attention")}
    shapes |= {f"layers.{i}.{name}": shape for i in range(depth) for name, shape in layer.items()}
    return {
        f"model.{name}.weight": rng.normal(len(shape) == 1, 0.05, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
