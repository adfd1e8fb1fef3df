"""The C half of the hot path, against its Python twin and a stand-in CUDA driver."""

import ctypes
import sys
from itertools import combinations
from types import SimpleNamespace

import pytest
import torch

from opreg.core import compiler, fastcall
from opreg.core.describe import describe
from opreg.core.plan import OUT, Launch


def calls(device):
    x = torch.zeros(64, device=device)
    square = x[:16].view(4, 4)
    tensors = [
        square,
        square.t(),
        x[1:17].view(4, 4),
        x[16:32].view(4, 4),
        square.view(torch.int32),
    ]
    tensors += [x[0], x[:0], x[:4], x[:8:2], x[:1].expand(4), torch.zeros(4), x[:1].view([1] * 40)]
    return [
        *[(tensor,) for tensor in tensors],
        *[(square, other) for other in (0, 1, -1, True, False, None, square)],
        *[([square], square), ([square, square],), ([square], [square]), ([square] * 1000,)],
    ]


def test_keys_tell_apart_exactly_what_pythons_do(one_rig):
    def both(values):
        ours, theirs = [], []
        keys = fastcall.module().describe(values, ours), describe(values, theirs)
        assert ours == theirs
        return keys

    for first, second in combinations(map(both, calls(one_rig.device)), 2):
        assert (first[0] == second[0]) == (first[1] == second[1])


@pytest.mark.parametrize("unknown", [1j, "mean", 2**70])
def test_other_values_are_left_to_python(unknown):
    addresses = []
    assert fastcall.module().describe((torch.zeros(1), unknown), addresses) is None
    assert addresses == []


@pytest.mark.skipif(torch.__version__ < "2.13", reason="earlier versions have no const accessor")
def test_describing_leaves_a_copy_on_write_tensor_shared():
    copy = (source := torch.ones(8))._lazy_clone()
    fastcall.module().describe((copy,), addresses := [])
    assert addresses == [source.const_data_ptr()]


def test_describing_keeps_no_reference():
    x = torch.zeros(1)
    before = sys.getrefcount(x)
    fastcall.module().describe(([x, x], x), [])
    assert sys.getrefcount(x) == before


@pytest.fixture
def driver(monkeypatch):
    """Records what CUDA would be told. The kernel takes 3 pointers, 3 int32 and 2 for scratch."""
    state = SimpleNamespace(context=77, status=0, launches=[])
    pointer, count = ctypes.c_void_p, ctypes.c_uint
    types = [ctypes.c_int64] * 3 + [ctypes.c_int32] * 3 + [ctypes.c_int64] * 2

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(pointer))
    def get_context(result):
        result[0] = state.context
        return 0

    @ctypes.CFUNCTYPE(ctypes.c_int, pointer)
    def set_context(context):
        state.context = context
        return 0

    @ctypes.CFUNCTYPE(
        ctypes.c_int, pointer, *[count] * 7, pointer, ctypes.POINTER(pointer), pointer
    )
    def launch(*arguments):
        values = [kind.from_address(arguments[-2][n]).value for n, kind in enumerate(types)]
        state.launches.append((*arguments[:-2], values))
        return state.status

    class Config(ctypes.Structure):
        _fields_ = (
            *[("sizes", count * 7), ("stream", pointer)],
            *[("attributes", ctypes.POINTER(ctypes.c_int)), ("count", count)],
        )

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(Config), *[pointer] * 3)
    def launch_ex(config, function, parameters, extra):
        config = config[0]
        state.attributes = config.count, config.attributes[0], config.attributes[2]
        parameters = ctypes.cast(parameters, ctypes.POINTER(pointer))
        return launch(function, *config.sizes, config.stream, parameters, extra)

    calls = {
        "cuLaunchKernelEx": launch_ex,
        "cuCtxGetCurrent": get_context,
        "cuCtxSetCurrent": set_context,
        "cuLaunchKernel": launch,
    }
    monkeypatch.setattr(fastcall, "_driver", lambda: SimpleNamespace(**calls))
    ptx = f".entry k({', '.join(f'.param .u{8 * ctypes.sizeof(kind)} p' for kind in types)})"
    monkeypatch.setattr(
        compiler, "load_plain_cuda", lambda _: compiler.LoadedKernel(5, 128, 64, ptx)
    )
    return state


LAUNCH = Launch(None, 9, ((1, 0), OUT), (), (4, (-7, 2**31 - 1)), {}, wide=False)


def test_launch_packs_arguments_and_gives_a_new_thread_the_context(driver):
    launcher = fastcall.cuda_launcher(LAUNCH, None, lambda index: 1000 + index, 3)
    driver.context = None
    launcher(9, LAUNCH.pointers, LAUNCH.scalars, [2**47, 16, 32])
    values = [16, 2**47, 32, 4, -7, 2**31 - 1, 0, 0]
    assert driver.launches == [(5, 9, 1, 1, 128, 1, 1, 64, 1003, values)]
    assert driver.context == 77


def test_a_chained_launch_may_start_early(driver):
    for launch in (LAUNCH, LAUNCH._replace(constants={"launch_pdl": True})):
        assert not hasattr(driver, "attributes")
        launcher = fastcall.cuda_launcher(launch, None, int, 3)
        launcher(9, LAUNCH.pointers, LAUNCH.scalars, [8, 16, 32])
    assert driver.launches[0] == driver.launches[1]
    assert driver.attributes == (1, 6, 1)  # programmatic stream serialization, allowed


def test_launch_reports_what_goes_wrong(driver):
    launcher = fastcall.cuda_launcher(LAUNCH, None, int, 0)
    with pytest.raises(TypeError, match="do not fit"):
        launcher(9, LAUNCH.pointers, (0,) * 600, [0, 0, 0])
    with pytest.raises(IndexError):
        launcher(9, LAUNCH.pointers, LAUNCH.scalars, [0])
    driver.status = 2
    with pytest.raises(RuntimeError, match="CUDA error 2"):
        launcher(9, LAUNCH.pointers, LAUNCH.scalars, [0, 0, 0])


def test_an_unexpected_binary_is_left_to_tritons_launcher(driver, monkeypatch):
    monkeypatch.setattr(compiler, "standard_launcher", lambda *_: "standard")
    assert fastcall.cuda_launcher(LAUNCH._replace(wide=True), None, int, 0) == "standard"


@pytest.mark.parametrize("in_c", [False, True])
def test_floats_and_dtypes_have_keys_of_their_own(in_c):
    key_of = fastcall.module().describe if in_c else describe
    values = [0.0, -0.0, 0, False, 1.5, float("nan"), None, torch.half, torch.bfloat16]
    assert len({key_of((value,), []) for value in values}) == len(values)
    assert key_of((float("nan"),), []) == key_of((float("nan"),), [])
