"""Which operands of a chunked call its trial must donate, to be like the real program.

XLA keeps temporaries in the buffers of results that are not yet written. A donated argument fills
such a buffer from the start, so a step that counted nothing alone can need all of its gradient.

It is known what the program donates, but not whether the results of the call are the program's.
They are taken to be if the call *updates* an operand, as in `w - rate * g`. A gradient alone has
the same shapes and updates nothing, and its buffers are the caller's.
"""

import collections

from jaxcau.interpreters.graph.nodes import Graph
from jaxcau.jaxprs.surroundings import Shape

_UPDATES = "add", "sub", "select_n", "convert_element_type"


def replaced_operands(graph: Graph, donated: frozenset[Shape]) -> tuple[int, ...]:
    """The positions of the operands that have a `donated` shape, and a result to replace them."""
    updated = {x for x in graph.inputs if x.shape in donated}
    for node in graph.nodes if updated else ():
        if node.name in _UPDATES and not updated.isdisjoint(node.inputs):
            updated.update(x for x in node.outputs if x.shape in donated)
    if not any(x in updated and x.producer for x in graph.outputs):
        return ()
    results = collections.Counter(x.aval for x in graph.outputs if x.nbytes)
    positions = []
    for position, x in enumerate(graph.inputs):
        if x.shape in donated and results[x.aval]:
            results[x.aval] -= 1
            positions.append(position)
    return tuple(positions)
