"""Decompositions, solves and Fourier transforms: they work on the last axes, and batch the rest."""

from collections.abc import Iterable

from jaxcau.interpreters.graph.nodes import Node
from jaxcau.interpreters.ways.way import Way, rule_for, same_axis

_OF_MATRICES = """
    cholesky cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur
    svd symmetric_product tridiagonal
"""


@rule_for(*_OF_MATRICES.split())
def of_matrices(node: Node) -> Iterable[Way]:
    return same_axis(node, range(node.inputs[0].ndim - 2))


@rule_for("lu_pivots_to_permutation")
def of_vectors(node: Node) -> Iterable[Way]:
    return same_axis(node, range(node.inputs[0].ndim - 1))


@rule_for("triangular_solve", "tridiagonal_solve")
def solve(node: Node) -> Iterable[Way]:
    """Besides the batch axes, the right-hand sides can be cut: each is solved for by itself."""
    ndim = node.inputs[-1].ndim
    yield from same_axis(node, range(ndim - 2))
    sides = ndim - 1 if node.params.get("left_side", True) else ndim - 2
    yield Way([None] * (len(node.inputs) - 1) + [sides], [sides])


@rule_for("fft")
def fft(node: Node) -> Iterable[Way]:
    return same_axis(node, range(node.inputs[0].ndim - len(node.params["fft_lengths"])))
