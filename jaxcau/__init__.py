"""Write a stateful layer for one example, batch it any way, and get the same answer."""

from jaxcau.fields import carry, state, static
from jaxcau.interpreters.plan.report import WholeBatchWarning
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
from jaxcau.transforms.apply_chunked import apply_chunked
from jaxcau.transforms.autobatch import autobatch
from jaxcau.transforms.batch_apply import BatchApply
from jaxcau.transforms.chunked import chunked
from jaxcau.transforms.explain import explain
from jaxcau.transforms.jacobians import hessian_chunked, jacfwd_chunked, jacrev_chunked
from jaxcau.transforms.object_stack import ObjectStack
from jaxcau.transforms.streamed import streamed
from jaxcau.transforms.vmap_chunked import vmap_chunked
from jaxcau.trees import axes, map_carry, merge, set_training, split
from jaxcau.whole_batches import whole_batch

# isort: split
# Written with the names above.
from jaxcau import nn, testing

Layer._join_in_chain = nn.sequential.chain

__all__ = [
    "BATCH",
    "INDEPENDENT",
    "BatchApply",
    "DroppedUpdateWarning",
    "Layer",
    "ObjectStack",
    "WholeBatchWarning",
    "apply_chunked",
    "autobatch",
    "axes",
    "batch_index",
    "batch_max",
    "batch_mean",
    "batch_min",
    "batch_moments",
    "batch_size",
    "batch_sum",
    "carry",
    "chunked",
    "example_key",
    "explain",
    "hessian_chunked",
    "jacfwd_chunked",
    "jacrev_chunked",
    "layer_cau_p",
    "map_carry",
    "merge",
    "nn",
    "set_training",
    "split",
    "state",
    "static",
    "streamed",
    "strict",
    "testing",
    "vmap_chunked",
    "whole_batch",
]
