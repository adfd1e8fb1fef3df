"""Run a function of plain tensors on the local shards of `DTensor`s.

A *signature* such as `"*_ _ -> *_"` has a word for each leading argument and each result, and a
letter for each of their dims. Ranks can work apart along a letter, and along the leading dims that
`*` stands for. They need a dim whole if it is `_`. A result that lacks a letter is a sum over it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opreg.core.torch_private import replicates_implicitly

Labels = list[str]

# Before, the backward pass of `to_local` cuts the graph, and second derivatives are silently lost.
HAS_SECOND_DERIVATIVES = torch.__version__ >= "2.12"


def on_shards(
    op: str,
    function: Callable[..., Any],
    fake: Callable[..., Any],
    signature: str,
    args: Sequence[Any],
) -> Any:
    """`function(*args)`, moving only what the signature needs. Without words, all is replicated.

    `fake` checks the whole tensors, so that all ranks raise alike, and gives the results' shapes.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    like = fake(*[_meta(arg) if isinstance(arg, Tensor) else arg for arg in args])
    likes = like if isinstance(like, tuple) else (like,)
    tensors = _on_one_mesh(op, {n: arg for n, arg in enumerate(args) if isinstance(arg, Tensor)})
    mesh = next(iter(tensors.values())).device_mesh
    takes, _, gives = signature.partition("->")
    labels = {n: _labels(takes, n, tensor) for n, tensor in tensors.items()}

    # Along each dim of the mesh, the first tensor that is cut where it may be decides for all.
    cuts = []
    for axis in range(mesh.ndim):
        placed = [(labels[n], tensor.placements[axis]) for n, tensor in tensors.items()]
        found = [own[each.dim] for own, each in placed if type(each) is Shard]
        cuts.append(next(iter([label for label in found if label != "_"]), ""))

    def placements(own: Labels, otherwise: Any) -> list[Any]:
        return [
            Shard(own.index(cut)) if cut in own else otherwise if cut else Replicate()
            for cut in cuts
        ]

    local = list(args)
    for n, tensor in tensors.items():
        moved = tensor.redistribute(mesh, placements(labels[n], Replicate()))
        if any(each.is_partial() for each in tensor.placements):
            # This sums the gradient. Before torch 2.11 the first one takes a term for the sum.
            moved = moved.redistribute(mesh, moved.placements)
        local[n] = moved.to_local(grad_placements=placements(labels[n], Partial()))
    found = function(*local)

    results: list[Tensor | None] = []
    for n, (part, whole) in enumerate(zip(found if isinstance(like, tuple) else (found,), likes)):
        if part is None:
            results.append(None)
            continue
        if not HAS_SECOND_DERIVATIVES and part.requires_grad and not torch.compiler.is_compiling():
            part.register_hook(_refuse_to_create_graph)
        own = _labels(gives, n, whole)
        layout: dict[str, Any] = {"shape": whole.shape, "stride": whole.stride()}
        final = placements(own, Replicate())
        if any(cut and cut not in own for cut in cuts):
            # Wrapped again below, or a partial gradient could reach a term without being summed.
            terms = DTensor.from_local(part, mesh, placements(own, Partial()), **layout)
            part = terms.redistribute(mesh, final).to_local()
        results.append(DTensor.from_local(part, mesh, final, **layout))
    return tuple(results) if isinstance(like, tuple) else results[0]


def numbered(args: Sequence[Any], count: int) -> Tensor:
    """`arange(count)` on the mesh of `args`. Its shard tells a rank which places are its own."""
    from torch.distributed.tensor import DTensor

    first = next(iter([arg for arg in args if isinstance(arg, DTensor)]))
    return DTensor.from_local(torch.arange(count, device=first.device), first.device_mesh)


def _refuse_to_create_graph(_: Tensor) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("on DTensors, opreg.fused needs torch 2.12 or later for create_graph")


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _labels(words: str, position: int, tensor: Tensor) -> Labels:
    if position >= len(words.split()):
        return ["_"] * tensor.dim()
    word = words.split()[position]
    letters = [letter for letter in word if letter not in "*."]  # "." is the word for no dims
    return [str(dim) for dim in range(tensor.dim() - len(letters))] + letters


def _on_one_mesh(op: str, tensors: dict[int, Tensor]) -> dict[int, Any]:
    from torch.distributed.tensor import DTensor

    meshes = [each.device_mesh for each in tensors.values() if isinstance(each, DTensor)]
    if any(mesh != meshes[0] for mesh in meshes[1:]):
        raise ValueError(f"{op}: the DTensors must be on one device mesh")
    if len(meshes) < len(tensors) and not replicates_implicitly(DTensor):
        raise TypeError(f"{op}: the tensors must be all DTensors, or none")
    return {
        n: each if isinstance(each, DTensor) else DTensor.from_local(each, meshes[0])
        for n, each in tensors.items()
    }
