"""A model with a table and experts across ranks, and the same model in one process."""

import torch
from ranks import place
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

from opreg.distributed import EngramEmbedding, ExpertParallel

ROWS, WIDTH, EXPERTS = 9, 3, 12  # nine rows leave the last of four ranks with none


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(count, WIDTH, WIDTH))
        self.register_buffer("gain", torch.rand(count) + 1)

    def forward(self, rows, counts):
        runs = zip(rows.split(counts.tolist()), self.weight, self.gain)
        return torch.cat([run @ weight * gain for run, weight, gain in runs])


class Whole(nn.Module):
    def __init__(self, sparse=False):
        super().__init__()
        torch.manual_seed(0)
        self.deep = nn.Sequential(nn.Sequential(nn.Embedding(ROWS, WIDTH, sparse=sparse)))
        self.experts, self.head = Experts(EXPERTS), nn.Linear(WIDTH, 2)

    def forward(self, indices, ids):
        x, experts = self.deep(indices), self.experts
        y = torch.einsum("th,tkhg,tk->tg", x, experts.weight[ids], experts.gain[ids])
        return self.head(y.tanh()).square().mean()


class Spread(nn.Module):
    def __init__(self, group=None, **options):
        super().__init__()
        self.ep = ExpertParallel(EXPERTS, group)
        table = EngramEmbedding(ROWS, WIDTH, group, max_tokens=12, **options)
        self.deep = nn.Sequential(nn.Sequential(table))
        self.experts = self.ep.keep_local(Experts(self.ep.num_local_experts))
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, indices, ids):
        rows, handle = self.ep.dispatch(self.deep(indices), ids)
        y = self.experts(rows, handle.tokens_per_expert)
        return self.head(self.ep.combine(y, handle, torch.ones(ids.shape)).tanh()).square().mean()


def loaded(group=None, **options):
    model = Spread(group, **options)
    model.load_state_dict(Whole().state_dict())
    return model


def fsdp(model, shape=None, **options):
    from torch.distributed.fsdp import fully_shard  # slow, and most ranks do without

    shape = shape or (place()[1],)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    return fully_shard(model, mesh=mesh, **options)


def batch(step, whole=False):
    """Twelve tokens, so that 1 to 4 ranks get equal shares."""
    generator = torch.Generator().manual_seed(step)
    indices = torch.randint(ROWS - 1, (12,), generator=generator)
    ids = torch.rand(12, EXPERTS, generator=generator).topk(2).indices
    rank, ranks = (0, 1) if whole else place()
    return indices.chunk(ranks)[rank], ids.chunk(ranks)[rank]


def assert_same(model, whole, of=lambda tensor: tensor):
    """Each parameter, or what `of` gives for it, is this rank's part of the whole model's."""
    for (name, ours), theirs in zip(model.named_parameters(), whole.parameters(), strict=True):
        found, expected = of(ours), of(theirs).to_dense()
        if name.startswith("head"):
            found = found.full_tensor() if hasattr(found, "full_tensor") else found
        else:
            rows = -(-len(expected) // model.ep.world_size)
            expected = expected[model.ep.rank * rows :][:rows]
        assert_close(found.to_dense(), expected, msg=lambda text, name=name: f"{name}: {text}")


def train(model, optimizers, steps, whole=False):
    for step in steps:
        model(*batch(step, whole)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
