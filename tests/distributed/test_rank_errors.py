"""One rank misbehaves. All raise the same error, and the group still works."""

import os
import signal
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from dense import check_layer, check_table
from ranks import all_raise, on_ranks, place

from opreg.distributed import EngramBuffer, EngramEmbedding, ExpertParallel, moe_combine

X, IDS, WEIGHTS = torch.ones(2, 4), torch.tensor([[0, 5], [3, -1]]), torch.ones(2, 2)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def refuse(function, good, cases):
    """The last rank changes some `good` arguments. Only across ranks can they disagree."""
    rank, ranks = place()
    for changes, kind, cause in cases:
        if "disagree" not in cause or ranks > 1:
            blame = f"{cause} on rank {ranks - 1}, " if "disagree" in cause else None
            with all_raise(kind, blame or f"rank {ranks - 1}: .*{cause}"):
                function(**good | (changes if rank == ranks - 1 else {}))
            function(**good)


@on_ranks(0, 3)
def test_constructors():
    refuse(
        ExpertParallel,
        {"num_experts": 6},
        [
            ({"num_experts": 0}, ValueError, "num_experts must be positive"),
            ({"num_experts": 6.0}, TypeError, "num_experts must be an int, not float"),
            ({"max_tokens": -1}, ValueError, "max_tokens must be positive"),
            ({"num_experts": 600}, ValueError, "disagree: num_experts is 600"),
            ({"max_tokens": 4}, ValueError, "disagree: max_tokens is 4"),
        ],
    )
    refuse(
        EngramBuffer,
        {"max_tokens": 4},
        [
            ({"storage": "disk"}, ValueError, "storage must be 'device' or 'host', not 'disk'"),
            ({"max_tokens": None, "static": True}, TypeError, "max_tokens must be an int"),
            ({"static": True}, ValueError, "disagree: static is True"),
        ],
    )
    refuse(
        EngramEmbedding,
        {"num_embeddings": 5, "embedding_dim": 2, "max_tokens": 4},
        [
            ({"num_embeddings": 2**31}, ValueError, "below 2"),
            ({"dtype": torch.int8}, TypeError, "dtype must be"),
            ({"embedding_dim": 3}, ValueError, "disagree: embedding_dim is 3"),
        ],
    )
    if place()[1] == 3:
        with all_raise(ValueError, "4 experts do not divide among 3 ranks"):
            ExpertParallel(4)
    for group in ("", "g" * 128):
        with pytest.raises(ValueError, match="1 to 127 characters"):
            moe_combine(X, X, X, X, group)
    with pytest.raises(TypeError, match="group must be a process group"):
        ExpertParallel(6, 2.5)


@on_ranks(0, 3)
def test_dispatch_and_combine():
    tracked = X.clone().requires_grad_()
    structure = [
        ({"x": [1.0]}, TypeError, "x must be a dense tensor"),
        ({"x": X.to("meta")}, TypeError, "x must be a dense tensor"),
        ({"x": X.to_sparse()}, TypeError, "x must be a dense tensor"),
        ({"x": None, "topk_ids": None}, TypeError, "x must be a dense tensor"),
        ({"x": tracked, "topk_ids": "ids"}, TypeError, "topk_ids must be a dense tensor"),
        ({"x": X[None]}, ValueError, r"x must have shape \[tokens, hidden\], not \[1, 2, 4\]"),
        ({"x": X.long()}, TypeError, "x has dtype torch.int64"),
        ({"topk_ids": IDS.float()}, TypeError, "topk_ids has dtype torch.float32"),
        ({"topk_ids": IDS[:1]}, ValueError, "x has 2 tokens, but topk_ids has 1"),
        ({"topk_ids": IDS[:, :0]}, ValueError, "top_k must be positive"),
        ({"x": X.half()}, ValueError, "disagree: the dtype of x is torch.float16"),
        ({"x": X[:, :3]}, ValueError, "disagree: the width of x is 3"),
        ({"topk_ids": IDS[:, :1]}, ValueError, "disagree: top-k is 1"),
        ({"x": tracked}, ValueError, "disagree: x.requires_grad is True"),
    ]
    values = [
        ({"topk_ids": IDS + 1}, ValueError, "out of range: token 0 names expert 6"),
        ({"topk_ids": IDS - 1}, ValueError, "out of range: token 1 names expert -2"),
        ({"topk_ids": IDS << 32}, ValueError, "out of range"),
        ({"topk_ids": int32([[-1, -1], [4, 4]])}, ValueError, "token 1 names expert 4 twice"),
    ]
    many = {"x": X.repeat(2, 1), "topk_ids": IDS.repeat(2, 1)}
    for max_tokens, more in ((None, values), (3, [(many, ValueError, "max_tokens is 3")])):
        ep = ExpertParallel(6, max_tokens=max_tokens)
        refuse(ep.dispatch, {"x": X, "topk_ids": IDS}, structure + more)
        (y, handle), (_, later) = ep.dispatch(X, IDS), ep.dispatch(X, IDS)
        _, foreign = ExpertParallel(6, max_tokens=3).dispatch(X, IDS)
        learnt = WEIGHTS.clone().requires_grad_()
        refuse(
            ep.combine,
            {"y": y, "handle": handle, "topk_weights": WEIGHTS},
            [
                ({"y": None}, TypeError, "y must be a dense tensor"),
                ({"y": torch.cat((y, X))}, ValueError, "rows that dispatch returned"),
                ({"y": y.int()}, TypeError, "y has dtype torch.int32"),
                ({"handle": 3}, TypeError, "handle must come from"),
                ({"handle": foreign, "topk_weights": learnt}, TypeError, "handle must come from"),
                ({"topk_weights": WEIGHTS.half()}, TypeError, "must have torch.float32"),
                ({"topk_weights": WEIGHTS[:1]}, ValueError, r"must have shape \[2, 2\]"),
                ({"transport": None}, ValueError, "transport must be"),
                ({"transport": "one_sided"}, ValueError, "disagree: transport is one_sided"),
                ({"y": y.bfloat16()}, ValueError, "disagree: the dtype of y is torch.bfloat16"),
                ({"handle": later}, ValueError, r"disagree: .* handle's dispatch is \d+"),
                ({"topk_weights": learnt}, ValueError, "disagree: .*requires_grad is True"),
            ],
        )
        ep.check()


@on_ranks(0, 3)
def test_moe_combine():
    rank, ranks = place()
    target = (rank + 1) % ranks

    def sending(*second):
        return {"assist_info": int32([[target, 0, 0], second])}

    good = {"expand_x": X, "recv_counts": int32([2]), "expert_scales": WEIGHTS}
    good |= sending(target, 1, 1)
    cases = [
        ({"expand_x": X[0]}, ValueError, r"expand_x must have shape \[rows, hidden\]"),
        ({"expand_x": X.double()}, TypeError, "expand_x has dtype torch.float64"),
        ({"expand_x": X.T.contiguous().T}, ValueError, "expand_x must be contiguous"),
        ({"assist_info": good["assist_info"].long()}, TypeError, "assist_info has dtype"),
        ({"assist_info": good["assist_info"][:1]}, ValueError, r"must have shape \[2, 3\]"),
        ({"recv_counts": 2}, TypeError, "recv_counts must be a dense tensor"),
        ({"recv_counts": int32([1, 1])}, ValueError, r"recv_counts must have shape \[1\]"),
        ({"recv_counts": int32([3])}, ValueError, "recv_counts is 3, but expand_x has 2 rows"),
        ({"recv_counts": int32([-1])}, ValueError, "recv_counts is -1"),
        ({"expert_scales": WEIGHTS.bfloat16()}, TypeError, "expert_scales has dtype"),
        ({"transport": "mail"}, ValueError, "transport must be"),
        (sending(ranks, 0, 0), ValueError, r"assist_info\[1\] .* out of range"),
        (sending(0, -1, 0), ValueError, "out of range"),
        (sending(0, 0, 2), ValueError, "out of range"),
        (sending(0, 2**31 - 1, 0), ValueError, "out of range"),
        (sending(0, 2, 0), ValueError, "out of range: rank 0 has 2 tokens"),
        (sending(0, 0, 0), ValueError, rf"repeats \(0, 0, 0\), which rank {ranks - 1} already"),
        ({"expand_x": X.half()}, ValueError, "disagree: the dtype of expand_x is torch.float16"),
        ({"expert_scales": torch.ones(2, 3)}, ValueError, "disagree: top-k is 3"),
    ]
    if ranks > 1:
        cases.append((sending(1, 1, 1), ValueError, r"repeats \(1, 1, 1\), which rank 0 already"))
    refuse(moe_combine, good, cases)


@on_ranks(0, 3)
def test_engram():
    buffer, indices = EngramBuffer(max_tokens=3, strict=True), int32([1, -1])
    refuse(
        buffer.write,
        {"shard": X},
        [
            ({"shard": X.numpy()}, TypeError, "shard must be a dense tensor, not ndarray"),
            ({"shard": X.double()}, TypeError, "shard has dtype torch.float64"),
            ({"shard": X[:0]}, ValueError, "must have rows and columns"),
            ({"shard": X[:1, :1].expand(2**31, 1)}, ValueError, "below 2"),
            ({"shard": X[:1]}, ValueError, r"disagree: the shard's shape is \[1, 4\]"),
            ({"shard": X.half()}, ValueError, "disagree: the shard's dtype is torch.float16"),
        ],
    )
    module = EngramEmbedding(2 * place()[1], 4, max_tokens=3, strict=True)
    for fetch in (buffer.fetch, buffer.fetch_async, buffer.fetch_train, module):
        refuse(
            fetch,
            {"indices": indices},
            [
                ({"indices": [1]}, TypeError, "indices must be a dense tensor"),
                ({"indices": indices.float()}, TypeError, "indices has dtype"),
                ({"indices": indices.repeat(2)}, ValueError, "4 indices, but max_tokens is 3"),
                ({"indices": int32([2 * place()[1]])}, ValueError, "an index is out of range"),
            ],
        )
    (_, ctx), (_, later) = buffer.fetch_train(indices), buffer.fetch_train(indices)
    refuse(
        buffer.fetch_grad,
        {"grad": X, "ctx": ctx},
        [
            ({"grad": X[:1]}, ValueError, r"grad must have shape \[2, 4\]"),
            ({"grad": X.half()}, TypeError, "grad has dtype torch.float16"),
            ({"ctx": None}, TypeError, "ctx must come from"),
            ({"ctx": later}, ValueError, r"disagree: .* context's fetch is \d+"),
        ],
    )


@on_ranks(0, 3)
def test_static_mode_raises_for_values_from_check():
    rank, ranks = place()
    ep, buffer = ExpertParallel(6, max_tokens=2), EngramBuffer(None, 2, strict=True, static=True)
    buffer.write(X)
    for bad, cause in (([[0, 6], [3, -1]], "is out of range"), ([[0, 0], [3, -1]], "repeats an")):
        rows, handle = ep.dispatch(X, int32(bad) if rank == ranks - 1 else IDS)
        out = ep.combine(rows, handle, WEIGHTS)
        assert out[:, 0].tolist() == [1 if rank == ranks - 1 else 2, 1]
        ep.dispatch(X, IDS)  # the flag is sticky
        with all_raise(ValueError, f"^dispatch: rank {ranks - 1}: .*{cause}"):
            ep.check()
        ep.check()
    rows = buffer.fetch(int32([0, 99 if rank == ranks - 1 else -1]))
    assert rows[:, 0].tolist() == [1, 0]
    with all_raise(ValueError, f"^fetch: rank {ranks - 1}: an index is out of range"):
        buffer.check()
    buffer.check()


@on_ranks(3)
def test_ranks_that_make_different_calls():
    rank, _ = place()
    ep, wide, buffers = ExpertParallel(6), ExpertParallel(600), [EngramBuffer(), EngramBuffer()]
    for buffer in buffers:
        buffer.write(X)
    rows, handle = ep.dispatch(X, IDS)
    tracked, _ = ep.dispatch(X.clone().requires_grad_(), IDS)
    for odd_call in (
        lambda: ep.combine(rows, handle, WEIGHTS),
        lambda: ep.dispatch(X, IDS),
        lambda: wide.dispatch(X, IDS),
        lambda: tracked.sum().backward(),
        lambda: ExpertParallel(6),
        lambda: buffers[1].fetch(IDS[0]),
        buffers[0].barrier,
    ):
        with all_raise(ValueError, "^fetch: the ranks disagree: .* on rank 1, but .* on rank 0"):
            odd_call() if rank == 1 else buffers[0].fetch(IDS[0])
    with all_raise(ValueError, "disagree: num_experts is 600 on rank 1"):
        (wide if rank == 1 else ep).dispatch(X, IDS)
    with all_raise(TypeError, "rank 0: x must be a dense .*\n.*rank 2: .*out of range"):
        ep.dispatch(None if rank == 0 else X, IDS + (rank == 2))
    if rank == 2:
        buffers[0].destroy()
    with all_raise(RuntimeError, "rank 2: the buffer has been destroyed"):
        buffers[0].fetch(IDS[0])
    check_layer(0, static=False)
    check_table(0, static=False)


@on_ranks(3, dying=[1])
def test_a_dead_rank_gives_the_others_an_error():
    ep = ExpertParallel(6)
    rows, handle = ep.dispatch(X, IDS)
    pair = dist.new_group([0, 2])
    dist.barrier()
    if place()[0] == 1:
        time.sleep(0.2)  # for the others to leave the barrier
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match=r"(?i)connection|socket|pipe"):
        ep.combine(rows, handle, WEIGHTS)
    check_layer(0, static=False, group=pair)


@on_ranks(2)
def test_a_rank_that_never_stores_its_rows_gives_the_other_an_error():
    patient = ExpertParallel(6)  # loads the kernels, which would eat into a short timeout
    patient.combine(*patient.dispatch(X, IDS), WEIGHTS, transport="one_sided")
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=3))
    ep, static = ExpertParallel(6, group), ExpertParallel(6, group, max_tokens=2)
    calls = [
        partial(each.combine, *each.dispatch(X, IDS), WEIGHTS, transport="one_sided", check=False)
        for each in (ep, static)
    ]
    for combine in calls:
        dist.barrier()
        assert combine()[:, 0].tolist() == [2, 1]
    if place()[0] == 0:
        with pytest.raises(RuntimeError, match="the rows of rank 1 did not arrive in time"):
            calls[0]()
        calls[1]()
        with pytest.raises(RuntimeError, match="the rows of rank 1 did not arrive in time"):
            static.check()


@on_ranks(3)
def test_a_stalled_rank_gives_the_others_an_error():
    """Rank 1 comes to the call only once the others have given up, so it would wait for ever."""
    dist.barrier()
    buffer = EngramBuffer(dist.new_group(timeout=timedelta(seconds=5)))
    buffer.write(X)
    if place()[0] != 1:
        with pytest.raises(RuntimeError, match=r"(?i)timed out|timeout|closed"):
            buffer.fetch(IDS[0])
    dist.barrier()
    with pytest.raises(RuntimeError):
        buffer.fetch(IDS[0])
