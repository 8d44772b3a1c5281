"""Imports Zennit without torchvision, which does not load beside PyTorch's CPU build."""

import importlib
import sys
import types


def import_zennit():
    if "zennit" in sys.modules:
        return sys.modules["zennit"]
    resnet = types.ModuleType("torchvision.models.resnet")
    resnet.BasicBlock, resnet.Bottleneck = type("BasicBlock", (), {}), type("Bottleneck", (), {})
    sys.modules[resnet.__name__] = resnet
    try:
        return importlib.import_module("zennit")
    finally:
        del sys.modules[resnet.__name__]
