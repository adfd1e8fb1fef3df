"""Tables and experts train under DDP and FSDP2 as the whole model does in one process."""

import copy
import gc
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import all_raise, on_ranks, place
from sharded import Experts, Spread, Whole, assert_same, batch, fsdp, loaded
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import distribute_module
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from opreg.distributed import EngramEmbedding, ExpertParallel, replicas


def check_training(model, wrapped):
    """With accumulation and clipping."""
    whole = Whole()
    assert_same(model, whole)
    optimizers = [torch.optim.Adagrad(each.parameters(), 0.1, eps=1) for each in (model, whole)]
    for step in (0, 2):
        with wrapped.no_sync() if isinstance(wrapped, DDP) else nullcontext():
            wrapped(*batch(step)).backward()
        wrapped(*batch(step + 1)).backward()
        sum(whole(*batch(step + n, whole=True)) for n in (0, 1)).backward()
        assert model.deep[0][0].weight.grad.is_sparse
        assert_same(model, whole, lambda tensor: tensor.grad)
        norms = [clip_grad_norm_(each.parameters(), 0.1, 2 + step) for each in (model, whole)]
        assert norms[1] > 0.1
        assert_close(*norms)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        assert_same(model, whole)


def through_meta():
    with torch.device("meta"):
        model = Spread()
    model.to_empty(device="cpu").load_state_dict(Whole().state_dict())
    return model


def assigned():
    model = Spread()
    model.load_state_dict(Whole().state_dict(), assign=True)
    return model


def swapped():
    torch.__future__.set_swap_module_params_on_conversion(True)
    model = loaded().double().float()
    torch.__future__.set_swap_module_params_on_conversion(False)
    return model


def thawed():
    return copy.deepcopy(loaded().requires_grad_(False)).requires_grad_()


@on_ranks(1, 2, 4)
def test_a_wrapped_model_trains_as_the_whole_one():
    makers = [loaded, lambda: loaded(static=True, storage="host")]
    if place()[1] == 2:
        makers += [through_meta, assigned, swapped, thawed, lambda: copy.deepcopy(loaded())]
    for make in makers:
        for wrap in (DDP, fsdp):
            model = make()
            check_training(model, wrap(model))


@on_ranks(4)
def test_subgroups_are_replicas_of_each_other():
    replicas.PIECE = 20
    for size in (2, 1):
        group, _ = dist.new_subgroups(size)
        model = loaded(group)
        if place()[0] >= size:  # DDP gives them the first group's
            for tensor in (*model.parameters(), *model.buffers()):
                tensor.detach().zero_()
        check_training(model, DDP(model))
        for shape in ((4,), (2, 2)):
            model = loaded(group)
            check_training(model, fsdp(model, shape))

    torch.manual_seed(place()[0])
    model = Spread(group)
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["deep.0.0.weight"])
    with all_raise(ValueError, "differs from its replica on rank 0"):
        DDP(model)

    # Each rank runs one expert of a list, and its replicas run the other.
    layer = nn.ModuleDict({"bias": nn.Linear(1, 1), "own": nn.ModuleList()})
    ExpertParallel(2, group).keep_local(layer["own"]).extend(nn.Linear(1, 1) for _ in range(3))
    layer.forward = lambda x: layer["bias"](x) + layer["own"][place()[0] % 2](x)
    wrapped = DDP(layer)
    wrapped(torch.ones(1)).backward()
    grads = [each.weight.grad for each in layer["own"]]
    assert [grad if grad is None else grad.item() for grad in grads] == [0.5, 0.5, None]


@on_ranks(2)
def test_around_the_wrappers():
    the_gradient_is_a_sum_outside_them()
    wrapping_may_come_first()
    the_wrappers_may_be_told_to_ignore_the_shards()
    ddps_options_hold()
    compiled_code_may_make_modules_and_step()
    fsdps_own_divisor_holds()
    a_subclass_may_add_replicas()
    recomputed_and_compiled_tables_are_averaged()
    an_overflow_on_one_rank_skips_the_step_on_all()
    what_would_mix_shards_is_refused()


def table_grad(table, wrapped):
    table.zero_grad()
    wrapped(torch.arange(4)).sum().backward()
    return table.weight.grad.to_dense().unique().tolist()


def with_head(table):
    head = nn.Linear(2, 1)
    nn.init.ones_(head.weight)
    return nn.Sequential(table, head)


def new_table(kind=EngramEmbedding):
    return kind(4, 2, max_tokens=4)


def the_gradient_is_a_sum_outside_them():
    model, other = with_head(new_table()), with_head(new_table())
    assert table_grad(model[0], model) == [2]
    wrapped = DDP(model)
    assert table_grad(model[0], wrapped) == [1]
    for outside in (other, copy.deepcopy(model)):
        assert table_grad(outside[0], outside) == [2]
    twin = copy.deepcopy(wrapped)
    assert table_grad(twin.module[0], twin) == [1]
    del wrapped
    gc.collect()
    assert table_grad(model[0], model) == [2]


def wrapping_may_come_first():
    for wrap in (DDP, fsdp):
        model = with_head(nn.Identity())
        wrapped = wrap(model)
        model[0] = new_table()
        assert table_grad(model[0], wrapped) == [1]
    with torch.device("meta"):
        model = Spread()
    for module in (model.deep[0][0], model.experts, model.head, model):
        fsdp(module)
    model.to_empty(device="cpu")
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if place()[0] else Whole().state_dict(), options=options)
    check_training(model, model)


def the_wrappers_may_be_told_to_ignore_the_shards():
    model = loaded()
    DDP._set_params_and_buffers_to_ignore_for_model(model, ["deep.0.0.weight", "experts.weight"])
    check_training(model, DDP(model))
    model = loaded()
    check_training(model, fsdp(model, ignored_params={model.deep[0][0].weight}))


def ddps_options_hold():
    for option in ("find_unused_parameters", "gradient_as_bucket_view"):
        model = loaded()
        check_training(model, DDP(model, **{option: True}))


def compiled_code_may_make_modules_and_step():
    """opreg's hooks are there for all modules and optimizers."""
    model = loaded()
    compiled = partial(torch.compile, backend="eager")
    made = compiled(lambda x: nn.Sequential(nn.ReLU())(x), fullgraph=True)
    assert made(-torch.ones(1)) == 0
    before, model.experts.weight.grad = model.experts.weight.clone(), torch.ones(6, 3, 3)
    compiled(torch.optim.SGD(model.parameters(), lr=1).step)()
    assert_close(model.experts.weight, before - 1)


def fsdps_own_divisor_holds():
    model = fsdp(with_head(new_table()))
    model.set_gradient_divide_factor(4)
    model.set_force_sum_reduction_for_comms(True)
    assert table_grad(model[0], model) == [0.5]


class Gated(EngramEmbedding):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.gate = nn.Parameter(torch.full((2,), place()[0] + 1.0))

    def forward(self, indices):
        return super().forward(indices) * self.gate


def a_subclass_may_add_replicas():
    model = with_head(new_table(Gated))
    wrapped = DDP(model)
    assert model[0].gate.tolist() == [1, 1]
    assert table_grad(model[0], wrapped) == [1]
    assert type(model.state_dict()["0.gate"]) is torch.Tensor
    with pytest.raises(RuntimeError, match="name it in ignored_params"):
        fsdp(with_head(new_table(Gated)))
    table = new_table(Gated)
    fsdp(table, ignored_params={table.weight})
    assert hasattr(table.gate, "to_local")


def recomputed_and_compiled_tables_are_averaged():
    table = new_table()
    model = with_head(torch.compile(table, fullgraph=True, backend="aot_eager"))
    assert table_grad(table, DDP(model).forward) == [1]
    model = with_head(new_table())
    wrapped = torch.compile(DDP(model), backend="aot_eager")
    assert table_grad(model[0], wrapped) == [1]
    model = with_head(new_table())
    model.forward = lambda ids: model[1](checkpoint(model[0], ids, use_reentrant=False))
    assert table_grad(model[0], DDP(model).forward) == [1]


def an_overflow_on_one_rank_skips_the_step_on_all():
    model, scaler = loaded(), torch.amp.GradScaler("cpu", init_scale=4)
    wrapped, optimizer = DDP(model), torch.optim.SGD(model.parameters(), lr=1)
    scaler.scale(wrapped(*batch(0))).backward()
    if place()[0]:
        model.experts.weight.grad[0] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    assert_same(model, Whole())


def what_would_mix_shards_is_refused():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    ep = ExpertParallel(2)
    for wrap in (DDP, fsdp):
        wrapped = wrap(experts := Experts(1))
        with all_raise(RuntimeError, "call keep_local before wrapping"):
            ep.keep_local(experts)
    with all_raise(TypeError, "experts must be a module"):
        ep.keep_local(wrapped.weight)
    with all_raise(ValueError, "disagree: the layout of the experts"):
        ep.keep_local(Experts(1 + ep.rank))
    with pytest.raises(RuntimeError, match="DDP has nothing to do"):
        DDP(new_table())
    own = ep.keep_local(Experts(1))
    distribute_module(own, init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match="has made DTensors of them"):
        torch.optim.SGD(own.parameters())
    own = ep.keep_local(Experts(1))
    with pytest.raises(ValueError, match="an optimizer of their own"):
        ZeroRedundancyOptimizer(own.parameters(), torch.optim.SGD)
    model = with_head(new_table())
    nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Tanh())
    for use in (DDP, nn.Module.state_dict):
        with pytest.raises(RuntimeError, match="cannot be parametrized"):
            use(model)
