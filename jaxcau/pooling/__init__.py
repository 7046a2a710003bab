"""What code for one example calls to see the rest of its batch.

Each function wraps a pooling primitive in a call, which finds the batch among the vmaps around it:

    batch_sum(x)  =  layer_cau[body = pool[reduction=Sum]](x)

Read `statistics` first. `keys` has a random key for each example, and `whole_batch` applies any
function to all the examples at once.
"""

# A pickle of version 0.1 finds these here.
from jaxcau.pooling.statistics import (
    batch_index,
    batch_max,
    batch_mean,
    batch_min,
    batch_moments,
    batch_size,
    batch_sum,
)

__all__ = [
    "batch_index",
    "batch_max",
    "batch_mean",
    "batch_min",
    "batch_moments",
    "batch_size",
    "batch_sum",
]
