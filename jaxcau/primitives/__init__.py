"""The primitives: what each one means, its parameters and its abstract evaluation.

A layer's call is one equation of `layer_cau_p`, and the pooling in its body is an equation of
`pool_p`. Without a vmap both are plain functions of one example. Their batching rules, which are in
`jaxcau.rules` with all other rules, turn them into operations on the batch:

    batch_sum(x)        is traced to  layer_cau[body = pool[reduction=Sum]](x)
    vmap(batch_sum)(xs) is traced to  pool[reduction=Sum](reduce_sum(xs))

Read `call` first, then `tags` and `axes`, which say how a call finds its batch, and then `pool`.
`running_sum` is the shortest example of a pooling primitive. `whole` and `operators` implement
`whole_batch`, and `chunked` and `rowwise` belong to chunking.
"""
