"""`EngramEmbedding`: a sharded table as a module, with a sparse gradient and checkpoints."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from opreg.distributed.agreement import Call
from opreg.distributed.channel import Group, is_capturing
from opreg.distributed.checks import UP_TO_FP32, check_count
from opreg.distributed.collective import define, dense, runs_directly, wants_grad
from opreg.distributed.fetch import REQUEST, fake_fetch, fetch
from opreg.distributed.fetch_grad import FetchContext, fetch_grad
from opreg.distributed.table import Table, pinned

# Hooks on saved tensors, such as activation checkpointing, hand a compiled backward pass a new
# tensor on the parameter's memory.
_parameters: WeakValueDictionary[tuple[Any, ...], Tensor] = WeakValueDictionary()


class EngramEmbedding(nn.Module):
    """An embedding whose `weight` holds only this rank's rows, and gets a sparse gradient.

    Each rank owns `ceil(num_embeddings / W)` consecutive rows, or what is left of them. Indices
    outside the table give zeros. Making one is collective, as are its forward and backward passes.
    The other arguments are `EngramBuffer`'s, and `device` does not apply to host storage.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        group: Group = None,
        *,
        max_tokens: int,
        storage: str = "device",
        strict: bool = False,
        static: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        table = self._table = Table("EngramEmbedding", group, max_tokens, storage, strict, static)
        channel, dtype = table.endpoint.channel, dtype or torch.get_default_dtype()
        with Call(channel, "EngramEmbedding") as call:
            check_count("num_embeddings", num_embeddings)
            check_count("embedding_dim", embedding_dim)
            if dtype not in UP_TO_FP32:
                raise TypeError(f"dtype must be fp16, bf16 or fp32, not {dtype}")
            table.rows, table.total = -(-num_embeddings // channel.ranks), num_embeddings
            check_count("the number of rows, rounded up to ranks,", table.rows * channel.ranks)
            self.first_row = min(channel.rank * table.rows, num_embeddings)
            shape = min(table.rows, num_embeddings - self.first_row), embedding_dim
            weight = torch.empty(shape, dtype=dtype, device="cpu" if table.host else device)
            self.weight = nn.Parameter(pinned(weight) if table.host else weight)
            call.terms = {
                "num_embeddings": num_embeddings,
                "embedding_dim": embedding_dim,
                "dtype": dtype,
            }
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw from N(0, 1). Ranks with one seed draw different rows, and stay in step."""
        seed = int(torch.randint(2**62, (), device="cpu")) + self.first_row
        if not self.weight.is_meta:
            generator = torch.Generator(self.weight.device).manual_seed(seed)
            nn.init.normal_(self.weight, generator=generator)

    def forward(self, indices: Tensor, *, check: bool = True) -> Tensor:
        """`[*indices.shape, embedding_dim]`, on the device of `indices`."""
        tracked, given = wants_grad(self.weight), dense(indices)
        flat = None if given is None else given.reshape(-1)
        request = self._table.request(tracked, check, tracked)
        if not tracked and runs_directly(flat):
            rows = fetch(self.weight.detach(), flat, *request)[0]
        else:
            rows = _embed_op(self.weight, flat, *request, torch.compiler.is_compiling())[0]
        return rows if given is None else rows.view(*given.shape, self.embedding_dim)

    def check(self) -> None:
        """As `EngramBuffer.check`."""
        self._table.endpoint.check("fetch")

    def sharded(self, local: Tensor) -> Tensor:
        """A tensor shaped like `weight`, as part of the whole table, for a distributed checkpoint.

        It shares the memory of `local`. Use it for an optimizer's state.
        """
        if not self._table.group:
            return local
        from torch.distributed.device_mesh import DeviceMesh  # these take a second to import
        from torch.distributed.tensor import DTensor, Shard

        mesh = DeviceMesh.from_group(self._table.endpoint.channel.group, local.device.type)
        shape, strides = (self.num_embeddings, self.embedding_dim), (self.embedding_dim, 1)
        return DTensor.from_local(local, mesh, [Shard(0)], shape=torch.Size(shape), stride=strides)

    def extra_repr(self) -> str:
        rows = f"{self.first_row}:{self.first_row + len(self.weight)}"
        return f"{self.num_embeddings}, {self.embedding_dim}, rows={rows}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        weight = self.weight if keep_vars else self.sharded(self.weight.detach())
        destination[prefix + "weight"] = weight

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        """Takes the sharded table or the whole of it. A bare shard could be another rank's."""
        key = prefix + "weight"
        weight = state_dict.get(key)
        if isinstance(weight, Tensor):
            if weight.shape[:1] != (self.num_embeddings,):
                error_messages = rest[-1]
                error_messages.append(
                    f"{key} must have the whole table's {self.num_embeddings} rows, "
                    f"not shape {list(weight.shape)}"
                )
                return
            own = slice(self.first_row, self.first_row + len(self.weight))
            state_dict[key] = weight.to_local() if hasattr(weight, "to_local") else weight[own]
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> EngramEmbedding:
        def on_the_host(tensor: Tensor) -> Tensor:
            converted = tensor.to(fn(torch.empty(0, dtype=tensor.dtype, device="cpu")).dtype)
            return converted if converted.is_sparse else pinned(converted)

        # Host storage is for tables that do not fit the device, so `model.cuda()` leaves it be.
        return super()._apply(on_the_host if self._table.host else fn, recurse)


def _sparse(weight: Tensor, sums: Tensor, entries: Tensor, count: Tensor, padded: bool) -> Tensor:
    padded = (padded or is_capturing(sums)) and weight.device == sums.device and len(weight) > 0
    if padded:
        # The padding adds zeros to a row that has a gradient anyway, if any has.
        entries = torch.where(entries < 0, entries[:1].clamp(min=0), entries)
    else:
        live = int(count)
        sums, entries = sums[:live].to(weight.device, copy=True), entries[:live].to(weight.device)
    # torch 2.11 warns of unchecked invariants even when its own argument turns them off.
    with torch.sparse.check_sparse_tensor_invariants(False):
        return torch.sparse_coo_tensor(
            entries.long()[None], sums, weight.shape, device=weight.device, is_coalesced=not padded
        )


def _accumulate(weight: Tensor, sums: Tensor, entries: Tensor, count: Tensor, padded: bool) -> None:
    """A compiled graph cannot return a sparse tensor, so this adds it to `weight.grad` itself."""
    parameter = weight if isinstance(weight, nn.Parameter) else _parameters.get(_memory(weight))
    if parameter is None:
        raise RuntimeError(
            "under torch.compile, EngramEmbedding's weight must be a parameter, "
            "and no hook on saved tensors may copy it"
        )
    grad = _sparse(parameter, sums, entries, count, padded)
    parameter.grad = grad if parameter.grad is None else parameter.grad + grad


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.device, tensor.shape, tensor.dtype


def _embed(weight: Tensor, *request: Any) -> list[Tensor]:
    if isinstance(weight, nn.Parameter):
        _parameters[_memory(weight)] = weight
    return fetch(weight.detach(), *request[:-1])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    weight, _, ctx.group, *_, ctx.static, ctx.check, _, _, ctx.traced = inputs
    # The values are not needed, so in eager mode an optimizer may step between the passes.
    ctx.weight = weight
    ctx.save_for_backward(*output[1:])


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    weight = ctx.weight
    settings = ctx.group, *weight.shape, weight.dtype, ctx.static
    context = FetchContext(*ctx.saved_tensors, *settings)  # type: ignore[call-arg]
    merged = fetch_grad(grads[0], context, ctx.group, ctx.check, "")
    padded = ctx.static and not ctx.check  # so that nothing at all is read on the host
    return (_accumulate_op if ctx.traced else _sparse)(weight, *merged, padded), *[None] * 15


_accumulate_op = define(
    "engram_accumulate(Tensor weight, Tensor sums, Tensor rows, Tensor count, bool padded) -> ()",
    _accumulate,
    lambda *_: None,
    capturable=False,
)
_embed_op = define(
    f"engram_embed({REQUEST}, bool traced) -> Tensor[]",
    _embed,
    fake_fetch,
    _setup_context,
    _backward,
)
