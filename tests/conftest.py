import functools
import gc
import os
import resource
import sys

import jax
import pytest
from hypothesis import HealthCheck, settings

from layerkit._core import native
from tests import optimization

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_traceback_in_locations_limit", 0)
# PyTorch's idle threads would spin on the cores of the other test processes.
os.environ["OMP_NUM_THREADS"] = "1"
# For pytest's workers, which start later: the compiler spends an eighth of its time in malloc.
os.environ["GLIBC_TUNABLES"] = "glibc.malloc.tcache_count=4096:glibc.malloc.hugetlb=1"
gc.set_threshold(100_000, 20, 100)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--optimized",
        choices=["some", "all", "none"],
        default="some",
        help="which tests run with XLA's optimisations on",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "optimized: runs with XLA's optimisations on")
    config.pluginmanager.register(optimization.Switch(config.getoption("optimized")))


def _select(name, monkeypatch):
    if name == "xla":
        return "xla"
    monkeypatch.setenv("LAYERKIT_INSTRUCTION_SET", name)
    return "native"


@functools.lru_cache(maxsize=1)
def _drop_programs(peak):
    """Runs whenever the peak has risen. Compiled programs would add up to 6 GB."""
    jax.clear_caches()
    gc.unfreeze()


@pytest.fixture(autouse=True, scope="module")
def _tidy_memory():
    """Or else every garbage collection walks all that earlier files traced."""
    unit = 1 if sys.platform == "darwin" else 1024
    if (peak := unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) > 2.2e9:
        _drop_programs(peak // 50e6)
    gc.collect()
    gc.freeze()


def pytest_generate_tests(metafunc):
    # Without the native kernels this raises, and so the suite fails.
    if "implementation" in metafunc.fixturenames:
        metafunc.parametrize("implementation", ["xla", *native.instruction_sets()], indirect=True)
    if "instruction_set" in metafunc.fixturenames:
        metafunc.parametrize("instruction_set", native.instruction_sets(), indirect=True)


@pytest.fixture
def implementation(request, monkeypatch):
    """Runs a test on plain JAX, and natively on every instruction set of this CPU."""
    return _select(request.param, monkeypatch)


@pytest.fixture
def instruction_set(request, monkeypatch):
    """Runs a test with the native kernels of every instruction set of this CPU."""
    _select(request.param, monkeypatch)
    return request.param


@pytest.fixture(params=["xla", "native"])
def either_implementation(request):
    """For tests of the Python side, which is the same for every instruction set."""
    return request.param


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield
