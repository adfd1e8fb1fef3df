import gc
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import HealthCheck, settings

import opreg
from opreg.core.flags import flags
from opreg.runtime import gate, profile, registry, scopes

pytest.register_assert_rewrite(*[it.stem for it in Path(__file__).parent.glob("support/*.py")])

from replanning import Replanning  # noqa: E402
from rig import CARD, RIGS, SIMULATED, assert_kernels_ran  # noqa: E402
from shared_memory import on_chip  # noqa: E402, F401

# One build of the gate serves the tests and scripts that move the cache folder.
os.environ["TORCH_EXTENSIONS_DIR"] = str(gate.build.cache_folder())
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Workers share the cores. Native results on overlapping memory also repeat only on one thread.
torch.set_num_threads(1)


def pytest_collection_finish():
    """The interpreter and the compilers make many objects. Spare them scans of what is imported."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_addoption(parser):
    parser.addoption("--whole", action="store_true", help="simulate all of OpInfo, not a subset")


def pytest_generate_tests(metafunc):
    if "rig" in metafunc.fixturenames:
        rigs, named = RIGS, metafunc.definition.get_closest_marker("backends")
        if named and not CARD:
            rigs = [rig for rig in SIMULATED if rig.backend in named.args]
        metafunc.parametrize("rig", rigs, ids=str, indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and CARD is None:
        pytest.skip("needs an accelerator")


@pytest.fixture(autouse=True)
def _isolate():
    torch.manual_seed(0)
    registry.registered_ops = {}
    before = flags()
    yield
    opreg.disable()
    assert scopes.active() is None
    assert flags() == before, "the test left a global flag of PyTorch changed"
    if CARD:
        torch.get_device_module(CARD.device).empty_cache()  # other workers share the card


def _narrowed(rig, request):
    only = request.node.get_closest_marker("only")
    return replace(rig, include=only.args) if rig and only else rig


@pytest.fixture
def rig(request):
    """Each back end with kernels of its own, in simulation, or else the card that is present."""
    return _narrowed(request.param, request)


@pytest.fixture
def one_rig(request):
    """For tests of the runtime, which no back end changes."""
    return _narrowed(CARD or next(rig for rig in SIMULATED if rig.backend == "portable"), request)


@pytest.fixture
def card(request):
    return _narrowed(CARD, request)


@pytest.fixture
def on_kernels(one_rig):
    """The whole test runs in a scope, and each of its calls must take a kernel."""
    with one_rig.use(), opreg.record() as log:
        yield
    assert_kernels_ran(log)


@pytest.fixture
def config_file(tmp_path):
    """Write `ops`, and any other top-level keys, to a config file."""

    def write(ops, name="tuned.yaml", **keys):
        path = tmp_path / name
        path.write_text(yaml.safe_dump({"version": 1, **keys, "ops": ops}))
        return path

    return write


@pytest.fixture
def planners(monkeypatch):
    """For a test that changes a planner's constants, or watches its steps."""
    profile._profile.cache_clear()
    yield Replanning(monkeypatch)
    profile._profile.cache_clear()


@pytest.fixture
def no_gate(monkeypatch):
    """As on a machine with no C++ compiler."""
    monkeypatch.setattr(gate, "why_missing", lambda: "there is no C++ compiler")
    monkeypatch.setattr(scopes, "_say_no_gate", lambda reason: None)
    scopes._slots.cache_clear()
    yield
    scopes._slots.cache_clear()


@pytest.fixture
def poisoned(monkeypatch):
    """The rows that the grouped matmul leaves alone hold NaN."""
    from opreg.fused import grouped

    def poisoning(function):
        def call(a, b, offs):
            result = function(a, b, offs)
            if b.dim() == 3:
                result[int(offs[-1]) :] = torch.nan
            return result

        return call

    native = torch.nn.functional.grouped_mm
    monkeypatch.setattr(grouped, "_looped", poisoning(grouped._looped))
    monkeypatch.setattr(
        torch.nn.functional, "grouped_mm", poisoning(lambda a, b, offs: native(a, b, offs=offs))
    )
