"""Builds the graphs that `accelerate` reads, and hides from its matchers what they do not know.

Every matcher goes by an equation's name. So an equation that is not quite what its name suggests
gets another name here, and then runs as it was written, on arrays in the function's own layout.
"""

from typing import Any

import jax
import numpy as np

from layerkit._graph.graph import Graph, Node
from layerkit._graph.tracing import Walker

_WINDOW = "window_dimensions window_strides padding base_dilation window_dilation"
# The parameters that the matchers know. Any other must be None, as `mul`'s `out_dtype` mostly is.
_KNOWN_PARAMETERS = {
    name: frozenset(parameters.split())
    for names, parameters in {
        "broadcast_in_dim": "shape broadcast_dimensions sharding",
        "concatenate": "dimension",
        "conv_general_dilated": (
            "window_strides padding lhs_dilation rhs_dilation dimension_numbers precision "
            "feature_group_count batch_group_count preferred_element_type out_sharding"
        ),
        "convert_element_type": "new_dtype weak_type sharding",
        "cumsum cumprod cummax cummin": "axis reverse",
        "dot_general": "dimension_numbers precision preferred_element_type out_sharding",
        "dynamic_slice": "slice_sizes",
        "gather": "dimension_numbers slice_sizes unique_indices indices_are_sorted mode fill_value",
        "integer_pow": "y",
        "iota": "dtype shape dimension sharding",
        "name": "name",
        "pad": "padding_config",
        "psum psum_invariant pvary": "axes axis_index_groups",
        "reduce_precision": "exponent_bits mantissa_bits",
        "reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or": "axes out_sharding",
        "reduce_window_sum reduce_window_max reduce_window_min": _WINDOW,
        "reshape": "new_sizes sharding",
        "reshard": "dst_sharding concrete_mesh",
        "rev squeeze": "dimensions",
        "round": "rounding_method",
        "select_and_scatter_add": f"select_prim {_WINDOW}",
        "sharding_constraint": "sharding layout context_mesh unconstrained_dims",
        "slice": "start_indices limit_indices strides",
        "split": "sizes axis",
        "stack unstack": "axis",
        "tile": "reps",
        "transpose": "permutation",
    }.items()
    for name in names.split()
}
_WIDE_TYPES = tuple(map(np.dtype, ("int64", "uint64", "float64", "complex128")))


class CautiousWalker(Walker):
    def graph(self, *args: Any, **kwargs: Any) -> Graph:
        graph = super().graph(*args, **kwargs)
        for node in filter(_is_unusual, graph.nodes):
            node.name, node.bodies = "unmatched", []
        return graph


WALKER = CautiousWalker("meaning", accelerated="faster")


def _is_unusual(node: Node) -> bool:
    # These were traced under a local `enable_x64`. Here, `jax.numpy` would narrow them.
    if not jax.config.read("jax_enable_x64") and any(
        value.has_type(np.number) and value.dtype in _WIDE_TYPES
        for value in (*node.inputs, *node.outputs)
    ):
        return True
    if node.bodies or node.primitive.name in ("layerkit_op", "jit"):
        return False
    given = {key for key, parameter in node.params.items() if parameter is not None}
    # A broadcast may permute its operand's axes too.
    places = list(node.params.get("broadcast_dimensions", ()))
    return not given <= _KNOWN_PARAMETERS.get(node.name, frozenset()) or places != sorted(places)
