"""The costly equations that are no layer of layerkit's, so that the report can list them too."""

from collections.abc import Iterator, Mapping
from typing import Any

from jax.extend import core

from layerkit._graph.graph import Graph, Node

_NO_KERNEL = "layerkit has no kernel for it"
_ALGEBRA = """cholesky cholesky_update custom_linear_solve eig eigh geqp3 geqrf hessenberg
householder_product lu qr schur svd triangular_solve tridiagonal tridiagonal_solve"""
_KINDS = {
    "conv_general_dilated": "convolution",
    "fft": "Fourier transform",
    "ragged_dot_general": "ragged product",
    "scan": "scan",
    "while": "while loop",
    **dict.fromkeys(("sort", "top_k", "approx_top_k"), "sort"),
    **dict.fromkeys(_ALGEBRA.split(), "linear algebra"),
    **dict.fromkeys(("pure_callback", "io_callback", "ffi_call", "pallas_call"), "outside code"),
    **dict.fromkeys(("reduce_window", "select_and_scatter", "select_and_gather_add"), "pool"),
    **dict.fromkeys(("reduce_window_max", "reduce_window_sum", "select_and_scatter_add"), "pool"),
    "reduce_window_min": "min pool",
}


def find(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        name, is_hidden = node.primitive.name, node.name == "unmatched"
        if name == "dot_general":
            is_batched = node.params["dimension_numbers"][1][0]
            yield node.left(
                "batched product" if is_batched else "dense", "XLA's product is as fast"
            )
        elif name in _KINDS:
            reason = "it has an option or a type that accelerate does not know"
            yield node.left(_KINDS[name], reason if is_hidden else _NO_KERNEL)
        elif not node.bodies and name != "layerkit_op" and _holds_costly(node.params):
            yield node.left(name, "accelerate does not look inside it")


def _holds_costly(params: Mapping[str, Any]) -> bool:
    return any(
        each.primitive.name in (*_KINDS, "dot_general") or _holds_costly(each.params)
        for jaxpr in core.jaxprs_in_params(params)
        for each in jaxpr.eqns
    )
