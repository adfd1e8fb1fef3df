"""Random MoE layers and tables, and what one process makes of them with plain PyTorch.

Every rank draws the inputs of all ranks from one seed, so each can work out its own answers.
"""

import random
from contextlib import contextmanager

import torch
from ranks import place
from torch.testing import assert_close

import opreg
from opreg.distributed import EngramBuffer, EngramEmbedding, ExpertParallel, moe_combine

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MAX_TOKENS = 7
LOCAL_OPS = {"moe_sort", "moe_permute", "moe_unpermute", "moe_unpermute_backward", "take_rows"}


@contextmanager
def on_kernels(expected, device="cpu", backend=None):
    """Inside, the `expected` ops run, and nothing runs but as a kernel."""
    scope = opreg.use(backend=backend, simulate=device == "cpu", force=True, include=expected)
    with scope, opreg.record() as log:
        yield
    assert {row.op for row in log.rows} == set(expected)
    for row in log.rows:
        assert row.path == "triton" or any(0 in shape for shape in row.shapes), row


def assert_equal(found, expected):
    assert_close(found.cpu(), torch.as_tensor(expected, dtype=found.dtype).cpu(), rtol=0, atol=0)


def integers(*shape, dtype):
    """So small that fp32 sums are exact in any order, and a rounded result has one right value."""
    return torch.randint(-8, 9, shape).to(dtype)


class Layer:
    """Expert e multiplies by a power of two of its own, and so does no rounding."""

    def __init__(self, seed, group=None, experts=None, top_k=None, hidden=None, tokens=None):
        self.group, (self.rank, self.ranks) = group, place(group)
        draw = random.Random(seed)
        torch.manual_seed(seed)
        self.experts = experts or self.ranks * draw.randint(1, 4)
        self.local = self.experts // self.ranks
        self.top_k = top_k or draw.randint(1, min(self.experts, 5))
        hidden, self.dtype = hidden or draw.choice((1, 5, 16)), DTYPES[seed % 3]
        counts = tokens or [draw.choice((0, 1, 4, MAX_TOKENS)) for _ in range(self.ranks)]
        # Some layers send everything to the first experts, and leave whole ranks idle.
        reach, unused = draw.choice((self.experts, self.top_k)), draw.choice((0, 0.3, 0.3, 1))
        if tokens:
            reach, unused = self.experts, 0.2
        self.all_ids = [
            torch.rand(count, reach)
            .argsort(1)[:, : self.top_k]
            .masked_fill(torch.rand(count, self.top_k) < unused, -1)
            .to(draw.choice((torch.int32, torch.int64)))
            for count in counts
        ]
        self.all_x = [integers(count, hidden, dtype=self.dtype) for count in counts]
        self.factors = 2.0 ** (torch.arange(self.experts) % 5 - 2)
        self.x, self.ids = self.all_x[self.rank], self.all_ids[self.rank]
        torch.manual_seed(seed + self.rank)
        self.weights = integers(*self.ids.shape, dtype=torch.float32) / 4
        self.grad = integers(*self.x.shape, dtype=self.dtype)

    def triples(self):
        """(local expert, rank, token, k) of the rows that this rank should get, in order."""
        return sorted(
            (expert % self.local, rank, token, k)
            for rank, ids in enumerate(self.all_ids)
            for token, row in enumerate(ids.tolist())
            for k, expert in enumerate(row)
            if expert >= 0 and expert // self.local == self.rank
        )

    def inputs(self, device="cpu"):
        x, weights = (t.to(device, copy=True).requires_grad_() for t in (self.x, self.weights))
        return x, self.ids.to(device), weights

    def run_experts(self, rows, handle):
        """Reads no value on the host, and leaves NaN in the dead rows."""
        mine = self.factors[self.rank * self.local :][: self.local].to(rows.device)
        return scale_by_expert(rows, handle.tokens_per_expert, mine)

    def expected(self):
        x, weights = (t.float().clone().requires_grad_() for t in (self.x, self.weights))
        gains = torch.where(self.ids >= 0, self.factors[self.ids] * weights, 0)
        out = (gains[..., None] * x[:, None]).sum(1)
        out.backward(self.grad.float())
        return out.detach().to(self.dtype), x.grad.to(self.dtype), weights.grad

    def verify(self, out, x, weights):
        out.backward(self.grad.to(out.device))
        for found, expected in zip((out, x.grad, weights.grad), self.expected()):
            assert_close(found.cpu(), expected, rtol=0, atol=0)


def scale_by_expert(rows, counts, factors):
    numbers = torch.arange(rows.shape[0], device=rows.device)
    experts = (numbers[:, None] >= counts.cumsum(0)).sum(1)
    factors = torch.nn.functional.pad(factors, (0, 1), value=torch.nan)
    return rows * factors[experts, None].to(rows.dtype)


def check_layer(seed, static, group=None, device="cpu", transport="collective", **sizes):
    layer = Layer(seed, group, **sizes)
    ep = ExpertParallel(layer.experts, group, MAX_TOKENS if static else None)
    x, ids, weights = layer.inputs(device)
    rows, handle = ep.dispatch(x, ids)

    triples = layer.triples()
    live = len(triples)
    capacity = layer.ranks * MAX_TOKENS * min(layer.top_k, layer.local)
    assert len(rows) == sum(handle.recv_splits) == (capacity if static else live)
    assert handle.recv_counts.tolist() == [live]
    assert handle.assist_info[:live].tolist() == [list(triple[1:]) for triple in triples]
    assert (handle.assist_info[live:] == -1).all()
    experts = [triple[0] for triple in triples]
    assert handle.tokens_per_expert.tolist() == [experts.count(e) for e in range(layer.local)]
    assert rows[:live].tolist() == [layer.all_x[rank][t].tolist() for _, rank, t, _ in triples]
    assert not rows[live:].any()
    for tensor in (handle.assist_info, handle.recv_counts, handle.tokens_per_expert):
        assert (tensor.dtype, tensor.device) == (torch.int32, x.device)

    y = layer.run_experts(rows, handle)
    layer.verify(ep.combine(y, handle, weights, transport=transport), x, weights)

    x, ids, weights = layer.inputs(device)
    rows, handle = ep.dispatch(x, ids)
    contract = layer.run_experts(rows, handle), handle.assist_info, handle.recv_counts, weights
    layer.verify(moe_combine(*contract, group, transport=transport), x, weights)

    with torch.no_grad():
        rows, handle = ep.dispatch(x, ids, check=False)
        y = layer.run_experts(rows, handle)
        out = ep.combine(y, handle, weights, transport=transport, check=False)
    assert_equal(out, layer.expected()[0])
    ep.check()


class Lookup:
    def __init__(self, seed, group=None, total=None, tokens=None):
        self.rank, self.ranks = place(group)
        draw = random.Random(seed)
        torch.manual_seed(seed)
        self.total = total or self.ranks * draw.choice((1, 3, 20))
        self.rows, self.dtype = -(-self.total // self.ranks), DTYPES[seed % 3]
        self.table = torch.randn(self.total, draw.choice((1, 5, 16))).to(self.dtype)
        self.mine = slice(self.rank * self.rows, (self.rank + 1) * self.rows)
        counts = tokens or [draw.choice((0, 1, 4, MAX_TOKENS)) for _ in range(self.ranks)]
        dtype = draw.choice((torch.int32, torch.int64))
        self.all_indices = [torch.randint(-2, self.total + 2, (n,), dtype=dtype) for n in counts]
        self.all_grads = [integers(n, self.table.shape[1], dtype=self.dtype) for n in counts]
        self.indices, self.grad = self.all_indices[self.rank], self.all_grads[self.rank]

    def inside(self, indices):
        return (indices >= 0) & (indices < self.total)

    def expected_rows(self):
        rows = self.table[self.indices.clamp(0, self.total - 1)]
        return rows.masked_fill(~self.inside(self.indices)[:, None], 0)

    def expected_grad(self):
        indices, grads = torch.cat(self.all_indices), torch.cat(self.all_grads).float()
        inside = self.inside(indices)
        total = torch.zeros(self.table.shape).index_add_(0, indices[inside], grads[inside])
        return total[self.mine].to(self.dtype)

    def asked(self):
        """Each rank's requests for this one's rows."""
        owned = range(self.total)[self.mine]
        return [[i - owned.start for i in each.tolist() if i in owned] for each in self.all_indices]

    def verify_grad(self, sums, entries, count):
        unique = sorted({row for each in self.asked() for row in each})
        assert count.tolist() == [len(unique)]
        assert entries.tolist() == unique + [-1] * (len(entries) - len(unique))
        assert (sums.dtype, entries.dtype, count.dtype) == (self.dtype, torch.int32, torch.int32)
        assert_equal(sums[: len(unique)], self.expected_grad()[unique])
        assert not sums[len(unique) :].any()

    def embedding(self, group=None, **options):
        options = {"max_tokens": MAX_TOKENS, "dtype": self.dtype, "strict": False} | options
        module = EngramEmbedding(*self.table.shape, group, **options)
        module.load_state_dict({"weight": self.table})
        return module


def check_table(seed, static, group=None, device="cpu", storage="device", **sizes):
    case = Lookup(seed, group, **sizes)
    indices, size = case.indices.to(device), case.ranks * MAX_TOKENS
    with EngramBuffer(group, MAX_TOKENS, storage, static=static) as buffer:
        buffer.write(case.table[case.mine].to(device))
        rows, ctx = buffer.fetch_train(indices)
        for found in (rows, buffer.fetch(indices, check=False), buffer.fetch_async(indices).wait()):
            assert found.device == indices.device
            assert_close(found.cpu(), case.expected_rows(), rtol=0, atol=0)

        owners = torch.where(case.inside(case.indices), case.indices // case.rows, case.ranks)
        asked = [row for each in case.asked() for row in each]
        assert ctx.perm.tolist() == owners.argsort(stable=True).tolist()
        assert ctx.send_counts.tolist() == [(owners == r).sum() for r in range(case.ranks)]
        assert ctx.recv_counts.tolist() == [len(each) for each in case.asked()]
        assert ctx.recv_local_entry.tolist() == asked + [-1] * (size - len(asked))
        assert ctx.num_recv.tolist() == [len(asked)]
        assert {tensor.dtype for tensor in ctx[:5]} == {torch.int32}

        padded = buffer.fetch_grad(case.grad.to(device), ctx)
        narrow = buffer.fetch_grad(case.grad.to(device), ctx, narrow=True, check=False)
        assert [len(tensor) for tensor in (*padded, *narrow)] == [
            size,
            size,
            1,
            *[padded[2]] * 2,
            1,
        ]
        case.verify_grad(*padded)
        case.verify_grad(*narrow)


def check_embedding(seed, static, group=None, device="cpu", storage="device"):
    case = Lookup(seed, group, total=(1, 5, 13, 24)[seed % 4])
    module = case.embedding(group, static=static, storage=storage).to(device)
    rows = module(case.indices.to(device)[None])
    assert_equal(rows, case.expected_rows()[None])
    rows.backward(case.grad.to(device)[None])
    assert module.weight.grad.is_sparse
    assert_equal(module.weight.grad.to_dense(), case.expected_grad())
    with torch.no_grad():
        assert_equal(module(case.indices.to(device)), case.expected_rows())
    return module
