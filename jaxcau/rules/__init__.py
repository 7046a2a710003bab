"""The rules of the primitives. Importing this package registers them with JAX.

A rule takes one equation and a transformation, and binds the equations that compute the transformed
result. For a call, each is "transform the body, and bind again":

    vmap(call(body))      = call(vmap(body)), or just vmap(body) on the batch axis
    jvp(call(body))       = call(forward half), then call(linear half)
    transpose(call(body)) = call(transpose(body))

`layer_cau_p` and the primitives in its body have one module for each transformation: read
`batching` first. The others have one module each. `running_sum` is the shortest complete example.
"""

from jaxcau.rules import (
    batching,
    chunked,
    dce,
    jvp,
    lowering,
    once,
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
    "once",
    "rowwise",
    "running_sum",
    "segment_sum",
    "transpose",
]
