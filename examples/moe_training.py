"""Train an MoE layer whose experts are spread over the ranks, beside a copy in one process.

    torchrun --standalone --nproc-per-node 4 examples/moe_training.py
    python examples/moe_training.py

It uses a card for each rank if there are enough, and otherwise the CPU.
"""

import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # if DDP imports it, it keeps the group alive and the exit can abort
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from opreg.distributed import ExpertParallel

EXPERTS, TOP_K, HIDDEN, TOKENS, STEPS, RATE = 24, 2, 32, 250, 8, 5.0


class Layer(nn.Module):
    """In one process, with all the experts."""

    def __init__(self, experts=EXPERTS):
        super().__init__()
        self.router = nn.Parameter(torch.randn(HIDDEN, EXPERTS) / HIDDEN**0.5)
        self.experts = nn.ParameterDict({"weight": torch.randn(experts, HIDDEN, HIDDEN)})
        self.experts.weight.data /= HIDDEN**0.5

    def route(self, x):
        scores, ids = (x @ self.router).topk(TOP_K)
        return scores.softmax(1), ids

    def forward(self, x):
        weights, ids = self.route(x)
        outputs = torch.einsum("th,tkhg->tkg", x, self.experts.weight[ids]).tanh()
        return (outputs * weights[..., None]).sum(1)


class LayerAcrossRanks(Layer):
    """Every rank has the router, and only its own experts."""

    def __init__(self, ep):
        super().__init__(ep.num_local_experts)
        self.ep = ep
        ep.keep_local(self.experts)  # for DDP, FSDP2, clipping and checkpoints

    def forward(self, x):
        weights, ids = self.route(x)
        rows, handle = self.ep.dispatch(x, ids)
        runs = zip(rows.split(handle.tokens_per_expert.tolist()), self.experts.weight)
        outputs = torch.cat([(run @ expert).tanh() for run, expert in runs])
        return self.ep.combine(outputs, handle, weights)


def train(layer, x, target, ranks=1):
    """One step on a share of the tokens. The mean of the ranks' losses is that of all."""
    loss = (layer(x) - target).square().sum() * ranks / (TOKENS * HIDDEN)
    loss.backward()
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter -= RATE * parameter.grad
    layer.zero_grad()
    return loss.detach()


def main():
    device = torch.device("cpu")
    if torch.accelerator.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)))
        device = torch.accelerator.current_accelerator()
    if "RANK" in os.environ:
        dist.init_process_group(dist.get_default_backend_for_device(device))
    ep = ExpertParallel(EXPERTS)

    torch.manual_seed(0)
    whole, mine = Layer().to(device), LayerAcrossRanks(ep).to(device)
    mine.load_state_dict(whole.state_dict())  # each rank keeps its own experts
    if dist.is_initialized():
        mine = DistributedDataParallel(mine)
    x = torch.randn(TOKENS, HIDDEN).to(device)
    target = x.roll(1, 1).tanh()
    my_x, my_target = (tensor.tensor_split(ep.world_size)[ep.rank] for tensor in (x, target))

    for step in range(STEPS):
        loss = train(mine, my_x, my_target, ep.world_size) / ep.world_size
        if dist.is_initialized():
            dist.all_reduce(loss)  # only to show it
        expected = train(whole, x, target)
        if ep.rank == 0:
            print(f"step {step}: loss {loss:.6f}, in one process {expected:.6f}")
        assert torch.isclose(loss, expected, rtol=1e-4)
    if dist.is_initialized():
        del mine  # if DDP is the last to hold the group, ending gloo's threads can deadlock
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
