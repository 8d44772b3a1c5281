"""Reads a compiled program."""

import re


def collectives(hlo):
    return set(re.findall(r" (all-\w+|all-to-all|collective-permute|reduce-scatter)\(", hlo))


def kernel_calls(hlo):
    """The names of the native kernels that it calls, sorted."""
    return sorted(re.findall(r'custom_call_target="layerkit_.*kernel = "(\w+)"', hlo))
