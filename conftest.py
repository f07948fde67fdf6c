"""Settings for the tests and the doctests. They have to be made before JAX starts."""

import gc
import os
import pathlib
import re
import shutil

if not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # Otherwise the CUDA plugin prints a traceback.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import hypothesis
import jax
import pytest

from pallas_te.kernels import devices
from pallas_te.kernels.interpret import runner
from pallas_te.kernels.matmul import tuning
from pallas_te.offline import topology

pytest.register_assert_rewrite("tests.support")

gc.set_threshold(100_000)  # Tracing makes millions of objects, and the default collects far too often.
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_traceback_in_locations_limit", 0)  # Recording them is a tenth of the time to lower.
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the cases that are marked exhaustive")
    parser.addoption("--interop-python", help="a Python that has the `interop` extra, for the tests marked interop")


def pytest_collection_modifyitems(config, items):
    def runs_by_default(item):
        marker, case = item.get_closest_marker("exhaustive"), item.callspec.id if hasattr(item, "callspec") else ""
        unless = marker.kwargs.get("unless", "") if marker else ""
        if item.get_closest_marker("gpu"):
            return True
        if "nvfp4" in case and "nvfp4" not in unless:  # Of all recipes it is the slowest to compile.
            return False
        return marker is None or (unless and re.search(unless, case))

    if not config.getoption("--exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if not runs_by_default(item)])
        items[:] = filter(runs_by_default, items)


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        chips = marker.args or ("hopper", "blackwell")
        if devices.device().chip not in chips:
            pytest.skip(f"needs a {' or '.join(map(str.title, chips))} GPU")
    if item.get_closest_marker("interop") and not item.config.getoption("--interop-python"):
        pytest.skip("needs transformers: run `make test-interop`")
    if item.get_closest_marker("offline") and not topology.is_available():
        pytest.skip("needs the CUDA compiler: install the 'offline' extra")


def _free_programs_beyond(mappings):
    """Each cached CPU program holds memory mappings, and Linux allows a process 65,530 of them by default."""
    maps = pathlib.Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > mappings:
        runner._warpgroup_program.cache_clear()
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True, scope="module")
def _room_for_a_module():
    _free_programs_beyond(25_000)


@pytest.fixture(autouse=True)
def _room_for_a_test():
    _free_programs_beyond(45_000)


@pytest.fixture(autouse=True)
def _no_tuning_file_of_the_developers(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(tuning, "default_path", lambda: tmp_path_factory.getbasetemp() / "absent" / "tuning.json")


@pytest.fixture(autouse=True)
def _on_the_cpu_unless_marked_gpu(request):
    if request.node.get_closest_marker("gpu") or jax.default_backend() == "cpu":
        yield
    else:
        with jax.default_device(jax.devices("cpu")[0]):
            yield


@pytest.fixture
def quick_compiles():
    """For programs that take far longer to compile than to run. It reaches the interpreter's threads too."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(autouse=True)
def _small_cpu_programs_compile_quickly(request):
    """The examples train, and choose for themselves."""
    if not {"gpu", "offline", "examples", "cli"} & set(request.keywords):
        request.getfixturevalue("quick_compiles")
