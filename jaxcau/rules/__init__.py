"""The rules of the primitives. Importing them registers them.

`layer_cau_p` and the primitives in its body have one module for each transformation: read
`batching` first. The others have one module each. `running_sum` is the shortest complete example.
"""

from jaxcau.rules import (
    batching,
    chunked,
    dce,
    jvp,
    lowering,
    rowwise,
    running_sum,
    segment_sum,
    transpose,
)

__all__ = [
    "batching",
    "chunked",
    "dce",
    "jvp",
    "lowering",
    "rowwise",
    "running_sum",
    "segment_sum",
    "transpose",
]
