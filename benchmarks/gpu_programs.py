"""Compiles each layer for an NVIDIA A100, and compares its program with that of Flax's layer.

This needs no GPU, and runs nothing. `make gpu-programs` installs XLA's GPU compiler, and calls it.
The exit status is 1 if a program costs too much more than Flax's, or convolves inserted zeros.
"""

import argparse
import dataclasses
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import topologies

from benchmarks.flax_pairs import Pair, all_pairs, as_function, with_gradients
from benchmarks.hlo_traffic import traffic

MOST_RATIO = 1.25
MIB = 2**20
# Less than this counts as this much, so that a few statistics do not fail against no bytes at all.
LEAST_BYTES = MIB

A100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA A100-SXM4-80GB"
dnn_version_info { major: 9 minor: 10 patch: 2 }
gpu_device_info {
  cuda_compute_capability { major: 8 }
  clock_rate_ghz: 1.41  core_count: 108  fpus_per_core: 64
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 166912
  shared_memory_per_core: 167936  l2_cache_size: 41943040
  device_memory_size: 79050250240  memory_bandwidth: 2039000000000
}
"""


@dataclasses.dataclass(frozen=True)
class Program:
    hlo: str
    traffic: int
    temporaries: int

    @property
    def convolves_inserted_zeros(self) -> bool:
        """Whether a stride's adjoint missed cuDNN's backward-data kernel.

        XLA then spaces the input out with a `pad`, whose third number for an axis is the gap.
        """
        has_gaps = re.search(r" pad\(.*padding=\S*\d+_-?\d+_[1-9]", self.hlo)
        return bool(has_gaps) and "__cudnn$conv" in self.hlo


def absent_a100() -> jax.Device:
    """Starts JAX on the CPU, and returns a GPU that can be compiled for."""
    from nvidia import cuda_nvcc

    # Tuning times kernels on the device, and Triton's products cannot be chosen without it.
    os.environ["XLA_FLAGS"] = (
        "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false "
        f"--xla_gpu_cuda_data_dir={cuda_nvcc.__path__[0]}"
    )
    jax.config.update("jax_platforms", "cpu")
    jax.devices()
    return topologies.get_topology_desc(
        "A100", "cuda", target_config=A100, topology="1x1x1"
    ).devices[0]


def compile_layer(
    layer: Callable[..., Any], shape: tuple[int, ...], device: jax.Device, *, gradients: bool
) -> Program:
    function, weights = as_function(layer)
    args = [weights, jax.ShapeDtypeStruct(shape, "float32")]
    if gradients:
        function, args = with_gradients(function), [*args, jax.eval_shape(function, *args)]
    on_device = jax.sharding.SingleDeviceSharding(device)
    args = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=on_device), args)
    compiled = jax.jit(function).lower(*args).compile()
    hlo = compiled.as_text()
    return Program(hlo, traffic(hlo), compiled.memory_analysis().temp_size_in_bytes)


def compare(pair: Pair, device: jax.Device, *, gradients: bool) -> tuple[list[str], list[str]]:
    """Returns two cells of the table, and the faults."""
    ours, flax = (
        compile_layer(layer, pair.shape, device, gradients=gradients)
        for layer in (pair.ours, pair.flax)
    )
    cells, faults = [], []
    for cost in ("traffic", "temporaries"):
        mine, theirs = getattr(ours, cost), getattr(flax, cost)
        cells.append(f"{mine / MIB:.0f} / {theirs / MIB:.0f}")
        if (ratio := mine / max(theirs, LEAST_BYTES)) > MOST_RATIO:
            faults.append(f"{ratio:.2f} times Flax's {cost}")
    # XLA has no route to the backward-data kernel for groups, whoever writes the convolution.
    if ours.convolves_inserted_zeros and getattr(pair.ours, "feature_group_count", 1) == 1:
        faults.append("misses cuDNN's backward-data kernel")
    return cells, [f"{pair.name}{', with gradients' * gradients}: {fault}" for fault in faults]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_programs", description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="check the layers whose name matches"
    )
    pattern, device = parser.parse_args().pattern, absent_a100()

    print(f"MiB, layerkit / Flax, compiled for an A100 by JAX {jax.__version__}\n")
    print("| Layer | Traffic | Temporaries | With gradients: traffic | Temporaries |")
    print("|---|---:|---:|---:|---:|")
    all_faults = []
    for pair in all_pairs(pattern):
        row = [pair.name]
        for gradients in (False, True):
            cells, faults = compare(pair, device, gradients=gradients)
            row += cells
            all_faults += faults
        print(f"| {' | '.join(row)} |", flush=True)
    if all_faults:
        sys.exit("\n".join(["", *all_faults]))
    print(f"\nAll are within {MOST_RATIO} times Flax's.")


if __name__ == "__main__":
    main()
