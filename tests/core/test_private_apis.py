"""What opreg assumes of PyTorch's and Triton's private parts."""

import inspect
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta

import pytest
import torch
import torch.utils.checkpoint
import triton
import triton.language as tl
import triton.testing
from ranks import on_ranks
from rig import assert_identical
from sampled import meta, profile_of, target_of
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import opreg
from opreg.core import compiler, torch_private
from opreg.core.describe import specs_of
from opreg.core.gpu import GpuDevice
from opreg.core.op import Target
from opreg.runtime import scopes
from opreg.runtime.decide import Decider
from opreg.runtime.planned import plan_call
from opreg.runtime.router import Router


def test_composites_are_told_apart():
    assert torch_private.is_composite("vstack")
    assert not torch_private.is_composite("cat.out")


def test_only_plain_calls_bypass_the_dispatcher(one_rig):
    plain, x = torch_private.can_bypass_dispatcher, one_rig.random(2, 2, dtype=torch.cfloat)
    assert plain([x, torch.nn.Parameter(x)])
    with torch.inference_mode(), torch.autocast(one_rig.device):
        assert plain([x.clone()])
    for unusual in (x.conj(), x.conj().imag, x.to_sparse(), x.to("meta"), 1.0):
        assert not plain([x, unusual])
    with TorchDispatchMode():
        assert not plain([x])
    seen = []
    torch.vmap(lambda row: seen.append((plain([x]), torch_private.is_transforming())) or row)(x)
    with forward_ad.dual_level():
        seen.append((plain([x]), torch_private.is_transforming()))
    assert seen == [(False, True)] * 2
    assert not torch_private.is_transforming()


def test_the_interpreter_restores_triton():
    def language():
        modules = (tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.block_type, triton.JITFunction)
        modules += (tl.semantic.TritonSemantic,)
        return [{k: v for k, v in vars(module).items() if callable(v)} for module in modules]

    x = torch.ones(3)
    with opreg.use(simulate=True):
        torch.cat([x] * 9)
        before = language()
        with pytest.raises(RuntimeError):
            torch.gather(x, 0, torch.tensor([3]))
    for found, expected in zip(language(), before):
        assert {name: found[name] for name in expected} == expected
    with pytest.raises(RuntimeError, match="outside of the scope of a kernel"):
        tl.zeros((2,), tl.int32)


@pytest.mark.gpu
def test_cuda_shortcuts(card):
    empty, current_device, raw_stream = torch_private.cuda_shortcuts()
    assert empty((2, 3), (1, 2), torch.half).stride() == (1, 2)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert raw_stream(current_device()) == side.cuda_stream


@pytest.mark.gpu
@pytest.mark.parametrize("count", [3, 12])
def test_the_launcher_for_other_triton_versions(card, count):
    tensors = [card.random(5, 7) for _ in range(count)]
    with card.use():
        profile = scopes.active().profile
    op, device = (
        profile.ops["cat"],
        GpuDevice(tensors[0].device, compiler.standard_launcher, compiler.current_target()),
    )
    target = Target(device, profile.target(op, tensors[0].device).entries)
    router = Router(Decider(op, profile.backend, True, lambda _: target), native=None)
    assert_identical(router.route(tensors), torch.cat(tensors))


def test_an_op_is_kept_in_order():
    """`test_whole_graphs.py` checks the order under Inductor, across ranks."""
    calls = []
    with torch.library._scoped_library("opreg_test", "FRAGMENT") as library:
        library.define("mark(Tensor x) -> Tensor")
        library.impl("mark", lambda x: calls.append(x.item()) or x.clone(), "CPU")
        library.impl("mark", torch.empty_like, "Meta")
        mark = torch.ops.opreg_test.mark.default
        torch_private.keep_in_order(mark)
        torch.compile(lambda x: (mark(x), mark(x + 1))[1], backend="aot_eager")(torch.ones(1))
    assert calls == [1, 2]


@on_ranks(1)
def test_a_groups_name_and_timeout():
    group = torch.distributed.new_group(timeout=timedelta(seconds=7))
    assert torch_private.group_named(group.group_name) is group
    assert torch_private.group_timeout(group, torch.device("cpu")) == timedelta(seconds=7)


@pytest.mark.parametrize(
    "hook", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
)
def test_a_module_with_any_hook_is_not_bare(hook):
    module = torch.nn.Linear(1, 1)
    everywhere = getattr(torch.nn.modules.module, f"register_module_{hook}")
    for register in (getattr(module, f"register_{hook}"), everywhere):
        assert torch_private.is_bare(module)
        with register(print):
            assert not torch_private.is_bare(module)


def test_what_else_a_module_holds():
    module = torch.nn.Linear(1, 1)
    module.register_full_backward_hook(print)
    assert torch_private.hooks_of(module) == [print]
    assert {"_state_dict_hooks"} <= torch_private.INERT_ATTRIBUTES < vars(module).keys()
    assert torch_private.is_replica(module._replicate_for_data_parallel())
    assert not torch_private.is_replica(module)
    assert not torch_private.is_compiled_in_place(module)
    module.compile()
    assert torch_private.is_compiled_in_place(module)
    assert torch_private.flattened([torch.ones(1, 2), torch.zeros(1)]).tolist() == [1, 1, 0]


def test_forward_hooks_buffers_and_gradient_hooks():
    module = torch.nn.BatchNorm1d(1)
    with module.register_forward_pre_hook(print), module.register_forward_hook(repr):
        assert torch_private.forward_hooks_of(module) == [print, repr]
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert torch_private.forward_hooks_of(None) == [print]
    assert torch_private.buffers_of(module)["running_mean"] is module.running_mean
    for register in (module.bias.register_hook, module.bias.register_post_accumulate_grad_hook):
        assert not torch_private.has_gradient_hooks(module.bias)
        with register(print):
            assert torch_private.has_gradient_hooks(module.bias)


def test_a_modules_call_can_be_found_and_intercepted():
    class Looking(torch.nn.Module):
        def forward(self, x):
            return x, torch_private.code_of_module_call() is inspect.currentframe().f_back.f_code

    torch_private.intercept_calls(Looking, lambda call, module, args, _: call(module, args[0] + 1))
    assert Looking()(1) == (2, True)
    torch_private.intercept_calls(Looking, None)
    assert Looking()(1) == (1, True)


def test_a_watcher_sees_what_each_op_writes():
    x, y, seen = torch.ones(1), torch.ones(1), []

    def watch(op, args, kwargs):
        named = torch_private.named_arguments(op, args, kwargs)
        seen.append((named["alpha"], [*map(id, torch_private.written_by(op, args, kwargs))]))
        return op(*args, **kwargs)

    with torch_private.Watching(watch):
        torch.add(x, y)
        x.add_(y, alpha=2)
    assert seen == [(1, []), (2, [id(x)])]
    assert torch_private.ops_called_by(lambda: torch.concat([x, y])) == [torch.ops.aten.cat.default]


def test_only_a_default_device_is_no_foreign_mode():
    with torch.device("cpu"):
        assert not torch_private.has_foreign_mode()
    for mode in (TorchDispatchMode(), torch.overrides.BaseTorchFunctionMode()):
        with mode:
            assert torch_private.has_foreign_mode()


def test_a_function_that_forbids_compiling_is_told_apart():
    assert torch_private.forbids_compiling(torch.compiler.disable(lambda: None))
    assert not torch_private.forbids_compiling(lambda: None)


def test_a_checkpoint_counts_what_it_has_saved():
    def count(x):
        x = x.sin().sin()
        return torch_private.saved_under(torch_private.checkpoint_of(torch_private.pack_hook())[0])

    for stops_early, expected in ((True, 2), (False, None)):
        with set_checkpoint_early_stop(stops_early):
            x = torch.ones(1, requires_grad=True)
            assert checkpoint(count, x, use_reentrant=False) == expected


def test_an_autotuner_compiles_all_its_candidates_before_it_times_any(monkeypatch):
    @triton.jit
    def kernel(count, BLOCK: tl.constexpr):
        pass

    for owner, name in ((triton.runtime.Autotuner, "prune_configs"), (triton.testing, "do_bench")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # to have it put back
    runs = []
    kernel.run = lambda count, BLOCK, warmup, **_: runs.append((count, BLOCK, warmup))
    compiler.hasten_autotuners(2, print)
    configs = [triton.Config({"BLOCK": block}) for block in (1, 2)]
    tuner = triton.autotune(configs, ["count"], do_bench=lambda *_, **__: [1.0])(kernel)
    tuner[(1,)](7)
    assert sorted(runs[:2]) == [(7, 1, True), (7, 2, True)]
    assert runs[2:] == [(7, 1, False)]


def test_a_modules_children_and_parameters():
    child = torch.nn.Linear(1, 1, bias=False)
    assert torch_private.children_of(torch.nn.Sequential(child)) == {"0": child}
    assert torch_private.parameters_of(child) == {"weight": child.weight, "bias": None}


SHIFT = tl.constexpr(3)


def test_a_kernels_key_is_the_same_whatever_was_compiled_before():
    def keys(*order):
        def callee(x):
            return x << SHIFT

        def caller(x):
            return callee_kernel(x)  # noqa: F821

        kernels = {"callee": triton.jit(callee), "caller": triton.jit(caller)}
        globals()["callee_kernel"] = kernels["callee"]
        return {name: compiler.source_key(kernels[name]) for name in order}

    assert keys("callee", "caller") == keys("caller", "callee")


def test_a_kernel_that_is_stored_without_its_ptx_gets_tritons_launcher(tmp_path, monkeypatch):
    op = profile_of("nvidia").ops["neg"]
    plan = plan_call(op, target_of("nvidia", op), specs_of([meta(64)], []), {}).plan
    for is_binary_only in (False, True):
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / str(is_binary_only)))
        monkeypatch.setenv("TRITON_STORE_BINARY_ONLY", str(int(is_binary_only)))
        compiled = compiler.compile_launch(plan.launches[0], compiler.cuda_target(9, 0))
        assert (compiler.plain_cuda_binary(compiled) is None) == is_binary_only


@pytest.mark.parametrize(
    ("module", "name"),
    [(torch.cuda, "_cuda_synchronize"), (torch.accelerator, "_accelerator_synchronizeDevice")],
)
def test_only_other_threads_wait_to_synchronize(module, name, monkeypatch):
    assert f"torch._C.{name}(" in inspect.getsource(module.synchronize)
    monkeypatch.setattr(torch._C, name, usual := lambda: "done", raising=False)
    with ThreadPoolExecutor() as pool, torch_private.synchronizing_waits():
        other = pool.submit(getattr(torch._C, name))
        assert getattr(torch._C, name)() == "done"
        assert not wait([other], 0.05).done
    assert other.result() == "done"
    assert getattr(torch._C, name) is usual


def test_the_wrappers_that_only_forbid_compiling_are_told():
    """A layer of transformers 5.17 keeps `checkpoint`, and must still be captured."""
    assert torch_private.forbids_compiling(torch.utils.checkpoint.checkpoint)
    assert torch_private.forbids_compiling(torch.compiler.disable(lambda: None))
    assert not torch_private.forbids_compiling(torch.no_grad()(lambda: None))
