"""`conv_in_loop_p`: JAX's convolution, with its parameters, and a lowering of its own for the CPU.

It enters a program after the last transformation, so it needs no other rule. As a primitive, it
leaves the choice to the platform that the program is lowered for.
"""

from jax import lax
from jax.extend import core

conv_in_loop_p = core.Primitive("conv_in_loop")
conv_in_loop_p.def_effectful_abstract_eval(lax.conv_general_dilated_p.abstract_eval)
