"""Any JAX function in the memory that you name, and stateful layers under any batching."""

from jaxcau.interpreters.fit.reports.refusing import NoPlanFitsError
from jaxcau.interpreters.fit.reports.whole_arrays import WholeBatchWarning
from jaxcau.layers.fields import carry, state, static
from jaxcau.layers.layer import DroppedUpdateWarning, Layer
from jaxcau.layers.trees import axes, map_carry, merge, set_training, split
from jaxcau.pooling.keys import example_key
from jaxcau.pooling.statistics import (
    batch_cumsum,
    batch_index,
    batch_logsumexp,
    batch_max,
    batch_mean,
    batch_min,
    batch_moments,
    batch_segment_sum,
    batch_size,
    batch_sum,
    batch_top_k,
)
from jaxcau.pooling.whole_batch import whole_batch
from jaxcau.primitives.axes import BATCH, INDEPENDENT, strict
from jaxcau.primitives.call import layer_cau_p
from jaxcau.transforms.apply_chunked import apply_chunked
from jaxcau.transforms.autobatch import autobatch
from jaxcau.transforms.batch_apply import BatchApply
from jaxcau.transforms.chunked import chunked
from jaxcau.transforms.explain import explain
from jaxcau.transforms.jacobians import hessian_chunked, jacfwd_chunked, jacrev_chunked
from jaxcau.transforms.jit import jit
from jaxcau.transforms.object_stack import ObjectStack
from jaxcau.transforms.streamed import streamed
from jaxcau.transforms.vmap_chunked import vmap_chunked

# isort: split
# Written with the names above.
from jaxcau import moved, nn, testing

moved.register_old_modules()

Layer._join_in_chain = nn.sequential.chain

__all__ = [
    "BATCH",
    "INDEPENDENT",
    "BatchApply",
    "DroppedUpdateWarning",
    "Layer",
    "NoPlanFitsError",
    "ObjectStack",
    "WholeBatchWarning",
    "apply_chunked",
    "autobatch",
    "axes",
    "batch_cumsum",
    "batch_index",
    "batch_logsumexp",
    "batch_max",
    "batch_mean",
    "batch_min",
    "batch_moments",
    "batch_segment_sum",
    "batch_size",
    "batch_sum",
    "batch_top_k",
    "carry",
    "chunked",
    "example_key",
    "explain",
    "hessian_chunked",
    "jacfwd_chunked",
    "jacrev_chunked",
    "jit",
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
