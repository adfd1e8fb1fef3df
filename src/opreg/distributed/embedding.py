"""`EngramEmbedding`: a sharded table as a module, with a sparse gradient and checkpoints."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from opreg.core.torch_private import is_transforming
from opreg.distributed import sparse_grad
from opreg.distributed.agreement import Call
from opreg.distributed.channel import Group
from opreg.distributed.checks import UP_TO_FP32, check_count
from opreg.distributed.collective import define, dense, runs_directly, wants_grad
from opreg.distributed.fetch import REQUEST, fake_fetch, fetch
from opreg.distributed.fetch_grad import FetchContext, fetch_grad
from opreg.distributed.keeper import keep_own
from opreg.distributed.layout import Layout, is_spread
from opreg.distributed.table import Table, pinned


class EngramEmbedding(nn.Module):
    """An embedding whose `weight` holds only this rank's rows, and gets a sparse gradient.

    Each rank owns `ceil(num_embeddings / W)` consecutive rows, or what is left of them. A negative
    index gives zeros, and one past the end is an error unless `strict=False`. Making a table is
    collective, as are its forward and backward passes. DDP and FSDP2 leave the rows alone, and
    inside them the gradient is the mean over the ranks, not the sum.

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
        strict: bool = True,
        static: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        near = None if device is None else torch.device(device)
        table = Table("EngramEmbedding", group, max_tokens, storage, strict, static, near, True)
        self._table, self.gradients = table, sparse_grad.Gradients(self)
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
        self._layout = Layout(channel, num_embeddings)
        self.reset_parameters()
        keep_own(self, self._layout)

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
        gradients = self.gradients
        if tracked and is_dynamo_compiling() and sparse_grad.connect(gradients.name):
            rows = _embed_op(self.weight.detach(), flat, *request, gradients.name, gradients.link)[
                0
            ]
        elif not is_compiling() and is_transforming():
            rows = fetch(self.weight, flat, *request)[0]  # in steps that PyTorch can follow
        elif not tracked and runs_directly(flat):
            rows = fetch(self.weight.detach(), flat, *request)[0]
        else:
            rows = _embed_op(self.weight, flat, *request, gradients.name, None)[0]
        return rows if given is None else rows.view(*given.shape, self.embedding_dim)

    def check(self) -> None:
        """As `EngramBuffer.check`."""
        self._table.endpoint.check("fetch")

    def sharded(self, local: Tensor) -> Tensor:
        """A tensor shaped like `weight`, as part of the whole table, for a distributed checkpoint.

        It shares the memory of `local`. One that is sharded already is returned as it is.
        """
        return self._layout.spread(local)

    def extra_repr(self) -> str:
        rows = f"{self.first_row}:{self.first_row + len(self.weight)}"
        return f"{self.num_embeddings}, {self.embedding_dim}, rows={rows}"

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP goes through this, if a module has it."""
        if name == "weight":
            if is_spread(value) and self._table.ranks > 1:
                raise RuntimeError(
                    "an EngramEmbedding's weight is this rank's rows, and cannot be sharded again "
                    "or replicated: name it in ignored_params"
                )
            self.gradients.disconnect()
        super().__setattr__(name, value)

    def _load_from_state_dict(self, *args: Any) -> None:  # type: ignore[override]
        if torch.__future__.get_swap_module_params_on_conversion():
            self.gradients.disconnect()
        super()._load_from_state_dict(*args)
        if self._table.host and not self.weight.is_meta:
            self.weight.data = pinned(self.weight.data)  # `assign=True` takes what it is given

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> EngramEmbedding:
        def on_the_host(tensor: Tensor) -> Tensor:
            converted = tensor.to(fn(torch.empty(0, dtype=tensor.dtype, device="cpu")).dtype)
            return converted if converted.is_sparse else pinned(converted)

        self.gradients.disconnect()
        # Host storage is for tables that do not fit the device, so `model.cuda()` leaves it be.
        return super()._apply(on_the_host if self._table.host else fn, recurse)


def _embed(weight: Tensor, *arguments: Any) -> list[Tensor]:
    *request, name, link = arguments
    if link is not None:
        sparse_grad.by_name[name].check_linked(weight)
    return fetch(weight.detach(), *request)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    weight, _, ctx.group, *_, ctx.static, ctx.check, _, _, ctx.name, ctx.link = inputs
    # The values are not needed, so an optimizer may step between the passes.
    ctx.weight = weight
    ctx.gradients = sparse_grad.by_name[ctx.name] if ctx.link is None else None
    ctx.save_for_backward(*output[1:])


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    weight, untracked = ctx.weight, [None] * 16
    settings = ctx.group, *weight.shape, weight.dtype, ctx.static
    context = FetchContext(*ctx.saved_tensors, *settings)  # type: ignore[call-arg]
    merged = fetch_grad(grads[0], context, ctx.group, ctx.check, "")
    pad = ctx.static and not ctx.check  # so that nothing at all is read on the host
    if ctx.link is None:
        return ctx.gradients.sparse(weight, *merged, pad), *untracked, None
    return None, *untracked, sparse_grad.put_aside_op(ctx.link, ctx.name, *merged, pad)


_embed_op = define(
    f"engram_embed({REQUEST}, str name, Tensor? link) -> Tensor[]",
    _embed,
    fake_fetch,
    _setup_context,
    _backward,
)
