"""Write a stateful layer for one example, batch it any way, and get the same answer."""

from jaxcau.fields import carry, state, static
from jaxcau.keys import example_key
from jaxcau.layer import DroppedUpdateWarning, Layer
from jaxcau.pooling import (
    batch_index,
    batch_max,
    batch_mean,
    batch_min,
    batch_moments,
    batch_size,
    batch_sum,
)
from jaxcau.primitives.axes import BATCH, INDEPENDENT, strict
from jaxcau.primitives.call import layer_cau_p
from jaxcau.trees import axes, map_carry, merge, set_training, split
from jaxcau.whole_batches import whole_batch

# isort: split
# Written with the names above.
from jaxcau import nn

__all__ = [
    "BATCH",
    "INDEPENDENT",
    "DroppedUpdateWarning",
    "Layer",
    "axes",
    "batch_index",
    "batch_max",
    "batch_mean",
    "batch_min",
    "batch_moments",
    "batch_size",
    "batch_sum",
    "carry",
    "example_key",
    "layer_cau_p",
    "map_carry",
    "merge",
    "nn",
    "set_training",
    "split",
    "state",
    "static",
    "strict",
    "whole_batch",
]
