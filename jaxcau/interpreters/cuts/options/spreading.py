"""How the arguments lie on a mesh, and so how the devices share a pass.

Mostly each device goes through its own rows, with a copy of all else, and the totals are combined
once, when the pass ends. But weights that the user has spread over the same devices, as in FSDP,
are so because a copy is too large. The devices then work *together*: a chunk has some rows from
each, and the compiler partitions it as it would the whole batch, gathering one weight at a time.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from jaxcau.interpreters.cuts.options.propagation import Candidates, Seeds
from jaxcau.interpreters.graph.nodes import Graph, Value
from jaxcau.interpreters.ways.chunks import Cut, Rows
from jaxcau.jaxprs.shardings import spec_of
from jaxcau.jaxprs.surroundings import Shape
from jaxcau.primitives.shards import Shards, as_names

# Up to this many bytes, gathering once is better than gathering for each chunk.
_MOST_GATHERED = 2**20


@dataclasses.dataclass(frozen=True)
class Spread:
    """What is known beyond the types, which show only Explicit mesh axes."""

    by_shape: Mapping[Shape, Sequence[Shards]] = dataclasses.field(default_factory=dict)
    """For the arguments of some shapes: the devices of each axis."""
    first_axis: Shards = dataclasses.field(default_factory=Shards)
    """For the other arguments."""

    def along(self, value: Value, axis: int) -> Shards:
        if known := self._known(value, axis):
            return known
        is_guessed = not (axis or value.producer or value.shape in self.by_shape)
        return (
            self.first_axis
            if is_guessed and not value.shape[0] % self.first_axis.count
            else Shards()
        )

    def _known(self, value: Value, axis: int) -> Shards | None:
        if value.nbytes and (names := spec_of(value.aval)[axis]):
            return Shards(as_names(names), value.aval.sharding.mesh)
        own = None if value.producer else self.by_shape.get(value.shape)
        return own[axis] if own and own[axis].names else None

    def of_weights(self, graph: Graph, found: Candidates) -> list[Shards]:
        """The devices of the arguments that an axis does not cut, if those are large."""
        weights = [x for x in graph.inputs if not found.of(x)]
        places = [(x, own) for x in weights for i in range(x.ndim) if (own := self._known(x, i))]
        is_large = sum(x.nbytes for x, _ in places) > _MOST_GATHERED
        return [own for _, own in places] if is_large else []

    def together(self, graph: Graph, seeds: Seeds, found: Candidates) -> Seeds | None:
        """Seeds for the devices to work together, if those of `seeds` hold spread weights too."""
        if not any(cut.rows.shards.names for _, cut in seeds.cuts):
            return None
        names = {name for shards in self.of_weights(graph, found) for name in shards.names}
        rows = {
            old: dataclasses.replace(
                old, length=old.local_length, shards=Shards(), together=old.shards
            )
            for old in dict.fromkeys(cut.rows for _, cut in seeds.cuts)
            if names.intersection(old.shards.names)
        }

        def changed(cut: Cut, new: Rows | None) -> Cut:
            return cut._replace(rows=new, outer=cut.outer * new.together.count) if new else cut

        cuts = [(value, changed(cut, rows.get(cut.rows))) for value, cut in seeds.cuts]
        return Seeds(cuts, [rows.get(old, old) for old in seeds.named]) if rows else None
