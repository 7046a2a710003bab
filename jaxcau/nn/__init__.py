"""Ready layers, for one example with features last. Written with the public API alone."""

from jaxcau.nn.batch_norm import BatchNorm
from jaxcau.nn.conv import Conv
from jaxcau.nn.dropout import Dropout
from jaxcau.nn.linear import Linear
from jaxcau.nn.sequential import Sequential
from jaxcau.nn.windows import AvgPool, GlobalAvgPool, MaxPool

__all__ = [
    "AvgPool",
    "BatchNorm",
    "Conv",
    "Dropout",
    "GlobalAvgPool",
    "Linear",
    "MaxPool",
    "Sequential",
]
