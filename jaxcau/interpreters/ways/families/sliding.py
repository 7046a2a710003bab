"""The geometry of a window that slides along one axis, which slices, pads, pooling and convolutions
share.

The operand's rows are spread out by `dilation`, and get `padding` before the first. Row `r` of the
result then reads `width` positions from `r * stride` on. A slice has width 1 and negative padding.
"""

import dataclasses
from fractions import Fraction

from jax import Array, lax
from jax.typing import ArrayLike

from jaxcau.interpreters.ways.chunks import Piece
from jaxcau.interpreters.ways.way import Near, replaced


@dataclasses.dataclass(frozen=True)
class Sliding:
    axis: int
    padding: int = 0
    width: int = 1
    stride: int = 1
    dilation: int = 1

    def near(self, fill: ArrayLike | None = None) -> Near:
        # JAX's parameters may be NumPy's integers, which a `Fraction` cannot work with.
        axis, padding, width, stride, dilation = map(int, dataclasses.astuple(self))
        low, high = -(padding // dilation), (width - 1 - stride - padding) // dilation + 1
        return Near(axis, low, max(low, high), Fraction(stride, dilation), fill)

    def padding_for(self, piece: Piece, x: Array) -> tuple[int, int]:
        """The padding with which the rows `x` give exactly the piece. It may be negative."""
        before = self.near().low * self.dilation + self.padding
        spread = (x.shape[self.axis] - 1) * self.dilation + 1
        return before, (piece.size - 1) * self.stride + self.width - before - spread

    def padded(self, piece: Piece, x: Array, length: int, fill: ArrayLike) -> Array:
        """The positions that the piece reads, from its rows `x` of an operand of this `length`."""
        x = piece.filled(x, self.near(), length, fill)
        widths = (*self.padding_for(piece, x), self.dilation - 1)
        if widths == (0, 0, 0):
            return x
        fill = fill if isinstance(fill, Array) else lax.full_like(x, fill, shape=())
        return lax.pad(x, fill, replaced([(0, 0, 0)] * x.ndim, self.axis, widths))


def spanned(taps: int, dilation: int) -> int:
    return (taps - 1) * dilation + 1
