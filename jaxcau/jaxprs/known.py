"""Which equations jaxcau's rules were written for.

Rules are filed by name, since JAX does not export every primitive. But anyone may call a primitive
"add", and a new JAX may give an old one a parameter that changes its meaning. So no code dispatches
on `eqn.primitive.name`. It asks one of these, which give "" for what they do not know:

    name_of(eqn)      the name, if the primitive is JAX's own, jaxcau's or Equinox's
    rule_name(eqn)    that name, if the rules also know all its parameters

Code that looks for something uses the first, and code that rewrites an equation the second.
"""

import collections
import functools
import sys

from jax.extend import core

from jaxcau.jaxprs.traits import ELEMENTWISE, FUSED_ATTENTION

# Of two primitives with one name, the one in the earlier package is meant.
_PACKAGES = "jaxcau", "jax.extend", "jax.lax", "jax", "equinox"

_WINDOW = "padding window_dimensions window_strides"
_DILATED = f"{_WINDOW} base_dilation window_dilation"
_PRODUCT = "out_sharding precision preferred_element_type"
_INDEXED = "dimension_numbers indices_are_sorted mode out_sharding unique_indices"

# The parameters of each primitive that has a rule, in any supported JAX. Before adding one, read
# what it does: a rule passes it on to each chunk unchanged, or drops it when it opens a call.
# With "=False" it is known only while it is off: an asynchronous `compute_on` returns a future.
_TABLE = {
    " ".join(ELEMENTWISE): "",
    "cbrt cos erfc exp exp2 expm1 log log1p log2 logistic rsqrt sin sqrt tan tanh": "accuracy",
    "bitcast_convert_type": "new_dtype",
    "conj": "input_dtype",
    "convert_element_type": "new_dtype sharding weak_type",
    "device_put": "copy_semantics devices srcs",
    "integer_pow": "y",
    "layout_constraint": "layout",
    "mul": "out_dtype",
    "name": "name",
    "once": "is_stored",
    "polynomial": "unroll",
    "reduce_precision": "exponent_bits mantissa_bits",
    "reshard": "concrete_mesh dst_sharding reduction_order",
    "round": "rounding_method",
    "sharding_constraint": "context_mesh layout sharding unconstrained_dims",
    # Shapes, slices and indexing
    "broadcast_in_dim": "broadcast_dimensions shape sharding",
    "concatenate": "dimension",
    "dynamic_slice": "slice_sizes",
    "dynamic_update_slice": "",
    "empty": "dtype out_sharding shape",
    "gather": f"{_INDEXED} fill_value slice_sizes",
    "iota": "dimension dtype shape sharding",
    "pad": "padding_config",
    "reshape": "dimensions new_sizes sharding",
    "rev squeeze": "dimensions",
    "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub": (
        f"{_INDEXED} update_consts update_jaxpr"
    ),
    "slice": "limit_indices start_indices strides",
    "split": "axis sizes",
    "stack unstack": "axis",
    "tile": "reps",
    "transpose": "permutation",
    # Reductions, sequences and windows
    "approx_top_k": (
        "aggregate_to_topk is_max_k k recall_target reduction_dimension "
        "reduction_input_size_override"
    ),
    "argmax argmin": "axes index_dtype",
    "cumlogsumexp cummax cummin cumprod cumsum": "axis reverse",
    "reduce": "computation dimensions jaxpr",
    "reduce_and reduce_or reduce_prod reduce_xor": "axes",
    "reduce_max reduce_min reduce_sum": "axes out_sharding",
    "reduce_window": f"{_DILATED} consts jaxpr",
    "reduce_window_max reduce_window_min reduce_window_sum": _DILATED,
    "select_and_gather_add": f"{_DILATED} select_prim",
    "select_and_scatter": f"{_WINDOW} scatter_consts scatter_jaxpr select_consts select_jaxpr",
    "select_and_scatter_add": f"{_WINDOW} select_prim",
    "sort": "dimension is_stable num_keys",
    "top_k": "axis is_stable k",
    "unvmap_all unvmap_any unvmap_max": "",
    # Collectives
    "all_gather": "all_gather_dimension axis_index_groups axis_name axis_size tiled",
    "all_gather_invariant": "all_gather_dimension axis_name axis_size tiled",
    "pbroadcast": "axis_name source",
    "pmax pmin psum": "axes axis_index_groups",
    "ppermute": "axis_name perm",
    "psum_invariant pvary": "axes",
    # Products and linear algebra
    "cholesky cholesky_update geqrf hessenberg householder_product lu": "",
    "conv_general_dilated": (
        f"{_PRODUCT} batch_group_count dimension_numbers feature_group_count lhs_dilation padding "
        "rhs_dilation window_strides"
    ),
    "dot_general": f"{_PRODUCT} dimension_numbers",
    "eig": (
        "compute_left_eigenvectors compute_right_eigenvectors enable_eigvec_derivs implementation"
    ),
    "eigh": "algorithm lower sort_eigenvalues subset_by_index",
    "fft": "fft_lengths fft_type",
    "geqp3": "use_magma",
    "lu_pivots_to_permutation": "permutation_size",
    "ormqr": "left transpose",
    "qr": "full_matrices pivoting use_magma",
    "ragged_dot_general": f"{_PRODUCT} group_offset ragged_dot_dimension_numbers",
    "scaled_dot": "dimension_numbers preferred_element_type",
    "schur": "compute_schur_vectors select_callable sort_eig_vals",
    "svd": "algorithm compute_uv full_matrices subset_by_index",
    "symmetric_product": "alpha beta",
    "triangular_solve": "conjugate_a left_side lower transpose_a unit_diagonal",
    "tridiagonal": "lower",
    "tridiagonal_solve": "perturb_singular",
    # Kernels
    " ".join(FUSED_ATTENTION): (
        "dropout_rate is_training layout mask_type scale score_mod seed sliding_window_length "
        "variadic_args"
    ),
    "ffi_call": (
        "attributes custom_call_api_version has_side_effect input_layouts input_output_aliases "
        "legacy_backend_config output_layouts result_avals target_name vmap_method"
    ),
    "pallas_call": (
        "compiler_params cost_estimate debug grid_mapping input_output_aliases interpret jaxpr "
        "mesh metadata name out_avals"
    ),
    # Random numbers
    "random_bits": "bit_width num_streams out_sharding shape",
    "random_fold_in random_unwrap": "",
    "random_gamma": "log_space out_sharding",
    "random_poisson": "dtype out_sharding",
    "random_seed random_wrap": "impl",
    "random_split": "out_sharding shape",
    "raw_bits": "shape",
    # Calls and control flow
    "call closed_call eval_jaxpr": "call_jaxpr",
    "composite": "attributes call_jaxpr jaxpr name version",
    "compute_on": "compiler_options_json compute_type is_async=False jaxpr out_memory_spaces",
    "cond": "branches branches_platforms",
    "custom_jvp_call": "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros",
    "custom_linear_solve": "const_lengths jaxprs",
    "custom_vjp_call": "bwd call_jaxpr fwd_jaxpr_thunk num_consts out_trees symbolic_zeros",
    "custom_vmap_call": "call in_tree out_tree rule",
    "jit": (
        "compiler_options_kvs ctx_mesh donated_invars in_layouts in_shardings inline jaxpr "
        "keep_unused name out_layouts out_shardings"
    ),
    "linear_call": "callee num_callee_consts num_res transpose_thunk",
    "remat2": "differentiated jaxpr policy prevent_cse",
    "remat_opt": "fun_jaxpr_thunk fwd_jaxpr num_consts num_res",
    "scan": "ft_in ft_out jaxpr length num_carry num_consts reverse unroll",
    "while": "body_jaxpr body_nconsts cond_jaxpr cond_nconsts",
}
PARAMETERS = {
    name: frozenset(parameters.split())
    for names, parameters in _TABLE.items()
    for name in names.split()
}


@functools.lru_cache(maxsize=1)
def _by_name(num_modules: int) -> dict[str, set[core.Primitive]]:
    """The primitives that are globals of `_PACKAGES`, found again when more has been imported."""
    found: dict[str, set[core.Primitive]] = {}
    for package in _PACKAGES:
        own = collections.defaultdict(set)
        for name, module in sys.modules.copy().items():
            if f"{name}.".startswith(f"{package}."):
                for value in list(getattr(module, "__dict__", {}).values()):
                    if issubclass(type(value), core.Primitive):
                        own[value.name].add(value)
        found = own | found
    return found


@functools.lru_cache(maxsize=4096)
def is_known(primitive: core.Primitive) -> bool:
    """Whether `primitive` is the one that its name stands for, and not a namesake."""
    return primitive in _by_name(len(sys.modules)).get(primitive.name, ())


def primitive_named(name: str) -> core.Primitive:
    """For one that JAX does not export."""
    (primitive,) = _by_name(len(sys.modules))[name]
    return primitive


def name_of(eqn: core.JaxprEqn) -> str:
    return eqn.primitive.name if is_known(eqn.primitive) else ""


def unknown_parameters(eqn: core.JaxprEqn) -> list[str]:
    """The parameters of `eqn` that the rules for its primitive have never seen."""
    if (known := PARAMETERS.get(name_of(eqn))) is None:
        return []
    new = (key for key in eqn.params if key not in known)
    return [key for key in new if f"{key}=False" not in known or eqn.params[key]]


def rule_name(eqn: core.JaxprEqn) -> str:
    return "" if unknown_parameters(eqn) else name_of(eqn)
