"""Chooses, for each test, between the compiler that users get and a quick one.

Half of the suite's time is compilation, and XLA's optimisations make a test three times as slow. So
most tests run without them. `--optimized=all` runs every test with them, and `-m optimized` selects
the tests that have them by default. `make test` and `make test-optimized` run the two kinds apart.
"""

import os
import re
import zlib

import jax
import pytest

from layerkit._core import native

EXAMPLES_AND_MANUAL = re.compile(r"tests/examples/|test_docs\.py")
# The inputs that an optimiser is likeliest to get wrong. Each such test runs its first case so.
HARD_CASES = re.compile(
    r"hard_cases\.py"
    r"|::\w*(_nan_|_ties|equal_maxima|exact_zeros|overflow|large_mean|stays_finite|background)"
)
# Of all other cases, chosen by a hash of their names. Each 1% of them adds 2% to the suite's time.
ONE_IN = 20

# Each flag's default, and its value for a quick compilation.
XLA_FLAGS = {"xla_cpu_parallel_codegen_split_count": ("32", "1")}
if jax.__version_info__[:2] == (0, 10):
    # The older code generator is a quarter quicker. Later versions abort on this flag.
    XLA_FLAGS["xla_cpu_use_fusion_emitters"] = ("true", "false")


def is_chosen(item):
    is_first_case = not (hasattr(item, "callspec") and any(item.callspec.indices.values()))
    if EXAMPLES_AND_MANUAL.search(item.nodeid) or (
        is_first_case and HARD_CASES.search(item.nodeid)
    ):
        return True
    # XLA compiles the same program for each instruction set, so the best stands for all.
    repeats = any(name in item.name for name in native.instruction_sets()[1:])
    return not repeats and zlib.crc32(item.nodeid.encode()) % ONE_IN == 0


class Switch:
    """A pytest plugin. `which` is "some", "all" or "none"."""

    def __init__(self, which):
        self.which = which
        self.given_flags = os.environ.get("XLA_FLAGS", "")
        self.optimizing = True
        if which != "all":
            self.optimize(False)

    def optimize(self, wanted):
        if wanted == self.optimizing:
            return
        self.optimizing = wanted
        jax.config.update("jax_disable_most_optimizations", not wanted)
        flags = [f"--{name}={on if wanted else off}" for name, (on, off) in XLA_FLAGS.items()]
        # Without `xla_flags_reset`, XLA reads the variable only once.
        os.environ["XLA_FLAGS"] = " ".join([self.given_flags, "--xla_flags_reset=true", *flags])
        # Neither setting is part of the key under which JAX keeps a compilation.
        jax.clear_caches()

    @pytest.hookimpl(tryfirst=True)
    def pytest_itemcollected(self, item):
        if is_chosen(item):
            item.add_marker("optimized")

    def wants(self, item):
        marked = item.get_closest_marker("optimized") is not None
        return self.which == "all" or (self.which == "some" and marked)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        """Runs the optimised tests together, so that the caches are cleared once."""
        items.sort(key=self.wants)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        self.optimize(self.wants(item))
