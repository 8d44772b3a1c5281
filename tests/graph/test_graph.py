"""A graph with its layers in place, and the direction of the package's imports."""

import ast

import jax
import pytest
from jax import lax

from layerkit._graph import layers
from layerkit._graph.equations import WALKER
from layerkit._graph.evaluation import Evaluation
from tests.support import ROOT, assert_close, normal

ARGS = normal((2, 3, 8, 8), (4, 3, 3, 3), (1, 4, 1, 1))


def block(x, kernel, bias):
    return (lax.conv(x, kernel, (1, 1), "SAME") + bias).std((2, 3))


def recognised():
    graph = WALKER.graph(jax.make_jaxpr(block)(*ARGS))
    return graph.with_layers(layers.find(graph))


def test_it_prints_each_layer_in_the_place_of_its_equations():
    given, convolution, statistics, *others = str(recognised()).splitlines()
    assert given == "given v0:float32[2,3,8,8], v1:float32[4,3,3,3], v2:float32[1,4,1,1]"
    assert convolution == f"v3:float32[2,4,8,8] = convolution({given.removeprefix('given ')})"
    assert statistics.endswith("v6:float32[2,4] = norm statistics(v3:float32[2,4,8,8])")
    assert not any("reduce_sum" in line or "8,8]" in line for line in others)


def test_a_layer_can_run_as_it_was_written():
    def compute(node, values):
        if node.layer:
            return [values[value] for value in node.outputs]
        return node.bind([values[value] for value in node.inputs])

    assert_close(Evaluation(compute).evaluate(recognised(), ARGS), block(*ARGS))


# A package imports only those of a lower rank.
RANKS = {"_core": 0, "_patches": 1, "conv3d": 2, "norm": 2, "recurrent": 2, "_graph": 3}
RANKS |= {"acceleration": 4, "relevance": 4, "interop": 5, "linen": 5}


@pytest.mark.parametrize("package", RANKS)
def test_imports_run_one_way(package):
    trees = (ast.parse(path.read_bytes()) for path in (ROOT / "layerkit" / package).rglob("*.py"))
    imports = [n for tree in trees for n in ast.walk(tree) if isinstance(n, ast.ImportFrom)]
    paths = [f"{each.module}.{name.name}".split(".") for each in imports for name in each.names]
    imported = {path[1] for path in paths if path[0] == "layerkit"} & RANKS.keys() - {package}
    assert {each for each in imported if RANKS[each] >= RANKS[package]} == set()
