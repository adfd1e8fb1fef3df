"""The kernels that draw: their distributions, their seeds, and when they may run at all."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import opreg
from opreg import plugin
from opreg.blocks.random import random_words
from opreg.core.language import jit, tl
from opreg.operators.random.likeness import is_alike
from opreg.runtime.decide import DRAWS

pytestmark = pytest.mark.only("random", "multinomial", "native_dropout_backward")

BF16, FP32, FP64, INT64 = torch.bfloat16, torch.float32, torch.float64, torch.int64
FILLS = {
    "uniform": (FP32, lambda x: x.uniform_(-3, 5)),
    "uniform fp16": (torch.float16, lambda x: x.uniform_()),
    "normal": (FP32, lambda x: x.normal_(2, 0.5)),
    "normal bf16": (BF16, lambda x: x.normal_()),
    "normal fp64": (FP64, lambda x: x.normal_()),
    "exponential": (FP32, lambda x: x.exponential_(4)),
    "bernoulli": (torch.bool, lambda x: x.bernoulli_(0.2)),
    "dice": (torch.int8, lambda x: x.random_(-2, 5)),
    "to": (FP32, lambda x: x.random_(1000)),
    "any byte": (torch.uint8, lambda x: x.random_()),
    "any positive": (INT64, lambda x: x.random_()),
    "any word": (INT64, lambda x: x.random_(-(2**63), None)),
    "most words": (INT64, lambda x: x.random_(-(2**63), 2**63 - 1)),
}


@jit
def words_kernel(seed, position, out):
    lane = tl.arange(0, 2)
    first, second = random_words(seed, tl.load(position + lane * 0))
    tl.store(out + lane, tl.where(lane == 0, first, second))


@pytest.mark.only("threefry")
@pytest.mark.parametrize(
    ("key", "counter", "words"),
    [
        (0, 0, [0x6B200159, 0x99BA4EFE]),
        (-1, -1, [0x1CB996FC, 0xBB002BE7]),
        (0x03707344_13198A2E, 0x85A308D3_243F6A88 - 2**64, [0xC4923A9C, 0x483DF7A0]),
    ],
)
def test_the_generator_gives_threefrys_published_answers(one_rig, key, counter, words):
    @plugin.op("threefry", overloads=["mul.Tensor"])
    def plan(target, seed, position):
        out = plugin.dense_like(seed, (2,))
        return plugin.Plan(out, (plugin.launch(words_kernel, 1, seed, position, out),))

    seed, position = torch.tensor([key, counter], device=one_rig.device)
    assert [word % 2**32 for word in one_rig.run(lambda: seed * position).tolist()] == words


@pytest.mark.parametrize("name", FILLS)
def test_a_fill_follows_pytorchs_distribution(one_rig, name):
    dtype, fill = FILLS[name]
    whole = torch.zeros(3, 2000, 2, dtype=dtype, device=one_rig.device)
    ours = one_rig.run(lambda: fill(whole[..., 1]))
    assert not whole[..., 0].any()
    assert is_alike(ours, fill(torch.empty_like(ours)))
    lines = torch.stack([ours[0, 1:], ours[1, 1:], ours[0, :-1]]).double()
    assert lines.corrcoef().triu(1).abs().max() < 0.1


def test_samples_of_near_distributions_are_told_apart():
    sample = torch.randn(6000)
    assert not is_alike(sample, torch.randn(6000) + 0.25)
    assert not is_alike(sample, torch.randn(6000) * 1.5)


def test_uniform_never_rounds_up_to_its_end(one_rig):
    x = torch.empty(2000, dtype=BF16, device=one_rig.device)
    assert one_rig.run(lambda: x.uniform_(1, 1.02)).unique().tolist() == [1, 1.0078125, 1.015625]


def test_chances_broadcast_and_are_checked(one_rig):
    x = torch.empty(3, 1000, device=one_rig.device)
    p = torch.tensor([[0.0], [0.5], [1.0]], device=one_rig.device)
    never, half, always = one_rig.run(lambda: x.bernoulli_(p)).mean(1).tolist()
    assert (never, half, always) == (0, pytest.approx(0.5, abs=0.06), 1)
    if one_rig.simulate:
        one_rig.check_error(lambda: x.bernoulli_(p * 2))


@pytest.mark.parametrize("p", [0.0, 0.25, 1.0])
def test_dropout_and_its_gradient_share_a_mask(rig, p):
    x = torch.randn(40, 50, device=rig.device).t().requires_grad_()
    out, mask = rig.run(lambda: torch.native_dropout(x, p, True))
    (grad,) = rig.run(lambda: torch.autograd.grad(out, x, x.detach()))
    assert mask.float().mean().item() == pytest.approx(1 - p, abs=0.04 * (0 < p < 1))
    assert out.stride() == x.stride()
    for found in out, grad:
        torch.testing.assert_close(found, x * mask / (1 - p or 1))


@pytest.mark.parametrize(("picks", "replacement"), [(1500, True), (1, False), (3, False)])
def test_multinomial_follows_the_weights(one_rig, picks, replacement):
    weights = torch.tensor([0, 8, 0, 1, 3, 0.5, 0], device=one_rig.device)
    weights = weights.expand(1 if replacement else 60, 7)
    ours = one_rig.run(lambda: torch.multinomial(weights, picks, replacement))
    assert set(ours.unique().tolist()) <= {1, 3, 4, 5}
    assert replacement or ours.sort().values.diff().all()
    assert is_alike(ours, torch.multinomial(weights, picks, replacement))
    firsts = ours if replacement else ours[:, 0]
    assert (firsts == 1).float().mean().item() == pytest.approx(
        0.64, abs=0.05 if replacement else 0.2
    )


@pytest.mark.parametrize("picks", [1, 4])
def test_multinomial_finds_the_few_categories_of_a_long_row(rig, picks):
    weights = torch.zeros(2, 1100, dtype=BF16, device=rig.device)
    weights[:, [0, 511, 1024, 1099]] = 1e-30
    ours = rig.run(lambda: torch.multinomial(weights, picks))
    assert weights.gather(1, ours).all()


@pytest.mark.parametrize("row", [[0.0, 0.0], [1.0, -1.0], [1.0, torch.nan], [1.0, torch.inf]])
def test_multinomial_refuses_bad_weights(one_rig, row):
    if not one_rig.simulate:
        pytest.skip("an assertion ends the card's context")
    one_rig.check_error(lambda: torch.multinomial(torch.tensor(row), 1))


def drawn(device, generator=None):
    return torch.empty(50, device=device).normal_(generator=generator)


def test_draws_follow_the_seed_and_a_given_generator(one_rig):
    def twice(seed):
        torch.manual_seed(seed)
        return one_rig.run(lambda: torch.stack([drawn(one_rig.device), drawn(one_rig.device)]))

    first = twice(1)
    assert torch.equal(first, twice(1))
    assert len(torch.cat([first, twice(2)]).unique()) == 200

    own = torch.Generator(one_rig.device).manual_seed(1)
    assert torch.equal(one_rig.run(lambda: drawn(one_rig.device, own)), first[0])
    torch.manual_seed(1)
    assert torch.equal(one_rig.run(lambda: drawn(one_rig.device, own)), first[1])
    assert torch.equal(one_rig.run(lambda: drawn(one_rig.device)), first[0])


@pytest.mark.parametrize("options", [{}, {"autotune": True}, {"verify": "strict"}], ids=str)
def test_no_config_changes_a_seeded_run(one_rig, config_file, options):
    def run():
        torch.manual_seed(3)
        return torch.multinomial(drawn(one_rig.device).abs(), 9)

    on = {"any": {"use": "kernel", "native_below": 0}}
    configs = config_file({"random": on, "multinomial": on}, version=2)
    with one_rig.use(force=False, configs=configs, **options), opreg.record() as log:
        ours = run()
    assert torch.equal(ours, run())
    assert {row.op: row.reason for row in log.rows}.items() >= {
        ("normal_", DRAWS),
        ("multinomial", DRAWS),
    }


def test_checkpointing_draws_the_same_mask_again(one_rig):
    x = torch.ones(100, device=one_rig.device, requires_grad=True)

    def step():
        out = checkpoint(lambda x: torch.native_dropout(x, 0.5, True)[0], x, use_reentrant=False)
        return out, *torch.autograd.grad(out.sum(), x)

    out, grad = one_rig.run(step)
    assert torch.equal(out, grad)
    assert set(out.tolist()) == {0, 2}


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_anew(card):
    x, graph = torch.ones(1000, device=card.device), torch.cuda.CUDAGraph()

    def capture():
        F.dropout(x)
        with torch.cuda.graph(graph):
            return F.dropout(x)

    def replay(seed=None):
        seed is None or torch.manual_seed(seed)
        graph.replay()
        return out.clone()

    out = card.run(capture)
    first = replay(5)
    assert not torch.equal(first, replay())
    assert torch.equal(first, replay(5))
