"""`conv_in_loop_p`: JAX's convolution, with the same parameters but another lowering on the CPU.

It replaces a convolution after the last transformation, so it needs no JVP or batching rule. Being
a primitive lets the choice of lowering wait until the platform is known. See
`interpreters/run/convolutions.py` for where it is used, and why.
"""

from jax import lax
from jax.extend import core

conv_in_loop_p = core.Primitive("conv_in_loop")
conv_in_loop_p.def_effectful_abstract_eval(lax.conv_general_dilated_p.abstract_eval)
