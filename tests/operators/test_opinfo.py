"""Every patched op against native, on PyTorch's own samples, reference inputs and error inputs.

A card runs all of them in every dtype, with the in-place and `out=` forms in fp32 and bf16.
`--whole` simulates all of them in every form. Otherwise each op gets a seeded few.
"""

import random
from itertools import islice

import pytest
import torch
from every_op import NEVER_ON_FEW_CORES
from opinfos import (
    ONLY_ON_A_CARD,
    OPS,
    Call,
    difference,
    differentiated,
    error_difference,
    infos_of,
    is_backward,
    sample_inputs,
    stem,
)
from rig import CARD, RIGS, STANDARD_DTYPES

import opreg

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
DTYPES = [*STANDARD_DTYPES, torch.complex64]
KERNEL_RUNS = 3  # a subset ends when it has had so many, or after TRIES samples
TRIES = 40
SIMULATED_ELEMENTS = 2**14


@pytest.fixture(autouse=True)
def _without_onednn():
    """Its gelu ignores the strides of `out`."""
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        yield


def pytest_generate_tests(metafunc):
    """A test for each rig, op and dtype, so that the compiles spread over xdist's workers."""
    if "dtype" not in metafunc.fixturenames:
        return
    gradients, cases = metafunc.function is test_gradients, []
    for rig in RIGS:
        whole = rig is CARD or metafunc.config.getoption("whole")
        for name in OPS:
            if (rig.simulate and name in ONLY_ON_A_CARD) or (is_backward(name) and not gradients):
                continue
            dtypes = _dtypes(rig, name, gradients, whole)
            cases += [pytest.param(rig, name, d, whole, id=f"{rig}-{name}-{d}") for d in dtypes]
    metafunc.parametrize(("on", "name", "dtype", "whole"), cases)


def _dtypes(rig, name, gradients, whole):
    pick = random.Random(f"{rig} {name}").choice
    if gradients and not is_backward(name):  # only autograd's plumbing is new
        return [] if rig.has_own_kernels else [torch.float32]
    if whole:
        return [*FLOATS, torch.float64] if gradients else DTYPES
    if rig.has_own_kernels:
        return [pick(FLOATS)]
    return FLOATS[:2] if gradients else [torch.float32, pick([d for d in DTYPES if d != FLOATS[0]])]


def samples_of(info, rig, dtype, whole, reference, requires_grad=False):
    if dtype not in info.supported_dtypes(rig.device):
        return []
    # Reference inputs begin with the samples, where an op has any. They are slow to make.
    samples = sample_inputs(info, rig.device, dtype, requires_grad, reference)
    calls = [Call.of(info, sample) for sample in samples]
    limit = SIMULATED_ELEMENTS * (4 if whole else 1) if rig.simulate else 2**62
    return [call for call in calls if all(tensor.numel() <= limit for tensor in call.tensors)]


def variants(info, call):
    yield call
    # Writing to elements that share memory is a race on a card, natively too.
    races = any(not first.is_cpu and _overlaps_itself(first) for first in call.tensors[:1])
    if info.inplace_variant and not races:
        yield call._replace(label=f"{call.label} in place", function=info.inplace_variant)
    if info.supports_out and isinstance(result := call.copied().outcome(), torch.Tensor):
        spaced = result.new_full((*result.shape, 2), 77)[..., 1]
        for out in (torch.full_like(result, 77), spaced, result.new_empty(0)):
            yield call._replace(kwargs=call.kwargs | {"out": out})


def _overlaps_itself(tensor):
    """In a way that PyTorch lets pass. It raises for a stride of 0."""
    if tensor.is_contiguous() or 0 in tensor.stride():
        return False
    places = torch.arange(tensor.untyped_storage().nbytes() // tensor.itemsize)
    return len(places.as_strided(tensor.shape, tensor.stride()).unique()) < tensor.numel()


def compare(rig, name, groups, whole, exact, include):
    """Each group holds one sample's variants. Returns the rows that the op logged."""
    wrong, judge = [], OPS[name].ambiguous if OPS[name].matches == "distribution" else None
    with opreg.record() as log:
        for call in (
            (c for group in groups for c in group) if whole else _subset(rig, name, groups, log)
        ):
            if found := difference(call, rig.use(include=include), exact, judge):
                wrong.append(f"{call}: {found}")
    assert not wrong, "\n".join([f"{len(wrong)} calls differ:", *wrong[:6]])
    return [row for row in log.rows if row.op == name]


def _subset(rig, name, groups, log):
    seeded = random.Random(f"{rig} {name} {len(groups)}")
    enough = 1 if rig.has_own_kernels else KERNEL_RUNS
    seeded.shuffle(groups)
    for group in islice(groups, TRIES):
        plain, *others = group
        yield plain
        yield from seeded.sample(others, min(1, len(others)))
        if sum(row.count for row in log.rows if row.op == name and row.config) >= enough:
            return


def assert_ran(rows):
    assert any(row.config for row in rows), f"no kernel ran: { {row.reason for row in rows} }"


def left_native(rig, name, dtype):
    """As the table of ops and the vendors' limits say."""
    if name == "floor_divide" and dtype != torch.float32:
        return True
    return rig.has_own_kernels and name in NEVER_ON_FEW_CORES


def usual(rig, name, dtype):
    """An op that takes no floats gets integers in their place."""
    takes_floats = any(
        torch.float32 in info.supported_dtypes(rig.device) for info in infos_of(name)
    )
    return dtype if takes_floats or dtype not in FLOATS else torch.int32


def test_samples_and_reference_inputs(on, name, dtype, whole):
    reference = whole or (dtype == torch.float32 and not on.has_own_kernels)
    must_run, dtype = dtype in FLOATS and not left_native(on, name, dtype), usual(on, name, dtype)
    groups = [
        variants(info, call)
        for info in infos_of(name)
        for call in samples_of(info, on, dtype, whole, reference)
    ]
    if not groups and dtype != torch.float32:
        pytest.skip("PyTorch has no kernel for the dtype")
    if whole and not on.simulate and dtype not in FLOATS[:2]:
        groups = [islice(group, 1) for group in groups]  # other forms would double the compiles
    rows = compare(on, name, groups, whole, OPS[name].exact, [name])
    if must_run:
        assert_ran(rows)


def test_gradients(on, name, dtype, whole):
    whole = whole and is_backward(name)  # autograd's own formulas need only a few samples
    groups = [
        [differentiated(call)]
        for info in infos_of(name)
        if info.supports_autograd and not is_backward(info.name)
        for call in samples_of(info, on, dtype, whole, whole, requires_grad=True)
        # At a NaN, the CPU's vector code disagrees with its scalar code and with CUDA.
        if not (on.simulate and any(tensor.isnan().any() for tensor in call.tensors))
    ]
    if not groups and not is_backward(name):
        pytest.skip("the op has no gradient")
    stems = {stem(overload) for overload in OPS[name].overloads}
    kin = [other for other, op in OPS.items() if stem(op.overloads[0]) in stems]
    kin = [other for other in kin if other == name or OPS[other].matches != "distribution"]
    rows = compare(on, name, groups, whole, False, kin)
    if dtype in FLOATS and is_backward(name):
        assert_ran(rows)


@pytest.mark.parametrize("family", sorted({op.config_name for op in OPS.values()}))
def test_error_inputs(rig, family):
    names = [name for name, op in OPS.items() if op.config_name == family]
    infos = {info.full_name: info for name in names for info in infos_of(name)}.values()

    def make_calls():
        # Some of them alias each other, so they are made twice and not copied.
        listed = [info for info in infos if info.error_inputs_func]
        cases = [
            (info, case) for info in listed for case in info.error_inputs_func(info, rig.device)
        ]
        return [Call.of(info, case.sample_input) for info, case in cases]

    native, calls = [call.outcome() for call in make_calls()], make_calls()
    if not calls:
        pytest.skip("PyTorch lists none")
    with rig.use(include=[family]):
        ours = [call.outcome() for call in calls]
    assert any(isinstance(outcome, Exception) for outcome in native)
    wrong = [(str(call), error_difference(*pair)) for call, *pair in zip(calls, ours, native)]
    assert [each for each in wrong if each[1]] == []
