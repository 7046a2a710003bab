"""Ready layers, for one example with features last. Written with the public API alone."""

from jaxcau.nn.attention import MultiHeadAttention
from jaxcau.nn.batch_norm import BatchNorm
from jaxcau.nn.conv import Conv, ConvTranspose
from jaxcau.nn.dropout import Dropout
from jaxcau.nn.embedding import Embedding
from jaxcau.nn.example_norms import GroupNorm, LayerNorm
from jaxcau.nn.linear import Linear
from jaxcau.nn.recurrent import GRUCell, LSTMCell
from jaxcau.nn.running_norm import RunningNorm
from jaxcau.nn.sequential import Sequential
from jaxcau.nn.spectral_norm import SpectralNorm
from jaxcau.nn.vector_quantizer import VectorQuantizer
from jaxcau.nn.windows import AvgPool, GlobalAvgPool, MaxPool, SumPool

__all__ = [
    "AvgPool",
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "Dropout",
    "Embedding",
    "GRUCell",
    "GlobalAvgPool",
    "GroupNorm",
    "LSTMCell",
    "LayerNorm",
    "Linear",
    "MaxPool",
    "MultiHeadAttention",
    "RunningNorm",
    "Sequential",
    "SpectralNorm",
    "SumPool",
    "VectorQuantizer",
]
