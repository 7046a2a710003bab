"""What each primitive is like: the sets of names that more than one part of jaxcau goes by.

Compare them with `known.rule_name(eqn)`, or `Node.name`, and never with a primitive's own name.
"""


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ELEMENTWISE = names(
    """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi
    bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi
    digamma div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2 log2p1 logistic
    lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square optimization_barrier or
    philox2x32 philox4x32 polygamma polynomial population_count pow random_clone random_gamma_grad
    real reduce_precision regularized_incomplete_beta rem reshard round rsqrt select_n
    sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi
    sqrt square stage stop_gradient sub tan tanh tanpi threefry2x32 threefry4x32 xor zeta
    layout_constraint once pbroadcast ppermute pvary"""
)
"""The primitives that treat each element by itself."""

PRODUCTS = names("conv_general_dilated dot_general ragged_dot_general scaled_dot")
FUSED_ATTENTION = "dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper"
KERNELS = frozenset({*FUSED_ATTENTION, "ffi_call", "pallas_call"})
"""The primitives that run code which neither jaxcau nor XLA can see into."""

VIEWS = names(
    """broadcast_in_dim copy layout_constraint name once optimization_barrier pvary reshape reshard
    sharding_constraint squeeze stop_gradient"""
)
"""They cost nothing, since XLA need not move any data for them."""

REARRANGING = names("concatenate pad rev slice split stack tile transpose unstack")
"""They move elements to places that are known in advance."""

COMPARISONS = names("eq eq_to ge gt le le_to lt lt_to ne")

PLAIN_CALLS = names("call closed_call eval_jaxpr jit")
"""They mean the same as their jaxpr, under every transformation."""

IMPLEMENTED = names(
    "detach index keep_shared layer_cau probe running_sum segment_sum tag whole_batch"
)
"""Those of jaxcau's own that need no ways: chunks cut a trace of their implementation."""
