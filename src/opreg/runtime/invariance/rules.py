"""What the mode does with each op. One that nothing here vouches for is refused in a forward."""

from __future__ import annotations

from enum import IntEnum
from functools import cache

import torch

from opreg.core import torch_private
from opreg.core.op import Op

# Aten's ops, besides views and those tagged pointwise, whose own kernels add nothing up.
_MEMORY = """
    empty empty_strided _efficientzerotensor resize set is_set_to record_stream _local_scalar_dense
    _assert_async _fused_sdp_choice arange range linspace logspace eye tril_indices triu_indices
    zero fill copy"""
_MOVES = """
    cat _chunk_cat split_with_sizes_copy flip roll repeat_interleave tril triu im2col
    channel_shuffle gather take index index_select masked_select index_fill index_copy
    masked_scatter scatter reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d"""
_COMPARISONS = """
    all any max min amax amin aminmax argmax argmin sort searchsorted bucketize isin nonzero
    nonzero_static count_nonzero histc _unique _unique2 unique_dim unique_consecutive"""
_POINTWISE = "complex polar floor_divide hardswish glu log_sigmoid_forward _prelu_kernel"
_DRAWS = "uniform normal exponential bernoulli random randperm multinomial native_dropout"
# It sorts its indices, and then adds each one's values apart from the others'.
_SORTED = "_index_put_impl"
_STEADY = frozenset(f"{_MEMORY} {_MOVES} {_COMPARISONS} {_POINTWISE} {_DRAWS} {_SORTED}".split())

_OWN_RULES = ("opreg", "profiler", "fsdp")  # namespaces whose ops are judged by what they call
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")


class Watch(IntEnum):
    """Which of an op's calls the gate objects to. `gate/route.h` has the same."""

    NOTHING = 0
    FALLBACKS = 1
    FORWARD_FALLBACKS = 2  # and gradients go native
    CALLS = 3


@cache
def is_steady(overload: str) -> bool:
    """Whether its native kernel gives an element the same bits in a call of any size."""
    namespace, _, overload = overload.rpartition("::")
    name, _, variant = overload.partition(".")
    if namespace:
        return namespace in _OWN_RULES or (namespace in _COLLECTIVES and "reduce" not in name)
    root = name.removeprefix("_foreach_").removesuffix("_")
    if root in _STEADY or name in _STEADY:
        return "reduce" not in variant
    if torch_private.aten_overload(overload).is_view:
        return True
    return _is_pointwise(name) or _is_pointwise(root)


@cache
def _is_pointwise(name: str) -> bool:
    """Not every overload of such an op has the tag."""
    packet = getattr(torch.ops.aten, name, None)
    variants = packet.overloads() if packet else []
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in variants)


def takes_any_route(op: Op, is_proven: bool) -> bool:
    """Whether its kernel and the fallback cannot be told apart, or draw at random."""
    is_exact = op.exact and not op.overloads
    return is_exact or op.matches == "distribution" or op.gives_native_bits(is_proven)


def has_steady_native(op: Op) -> bool:
    """Then the mode does without our kernel, which a threshold would mix with that one."""
    overloads = [each for each in op.overloads if torch_private.exists(each)]
    return op.family == "pointwise" or (bool(overloads) and all(map(is_steady, overloads)))


def watch_of(op: Op, is_proven: bool, is_bare: bool) -> Watch:
    if op.invariant:
        # PyTorch's kernels for these repeat from run to run, and split long sums.
        has_better = op.family in ("matmul", "reduce") and not is_bare
        return Watch.FORWARD_FALLBACKS if has_better else Watch.FALLBACKS
    if takes_any_route(op, is_proven) or has_steady_native(op):
        return Watch.NOTHING
    return Watch.CALLS


def suspects(dispatch_key: str) -> list[str]:
    """The overloads that compute on this device, and that nothing vouches for.

    One of aten's that has no kernel of its own there is made of others.
    """
    return [each for each in torch_private.all_overloads() if _is_suspect(each, dispatch_key)]


@cache  # so that the answer is from before any patch
def _is_suspect(overload: str, dispatch_key: str) -> bool:
    computes = torch_private.has_own_kernel(overload, dispatch_key)
    if "::" in overload:
        computes |= torch_private.has_own_kernel(overload, "CompositeExplicitAutograd")
    return computes and not is_steady(overload)
