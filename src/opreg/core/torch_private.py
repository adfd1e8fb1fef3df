"""Every private PyTorch API that opreg uses. `test_private_apis.py` pins each down."""

from __future__ import annotations

import ctypes
import inspect
import sys
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial, reduce, wraps
from operator import or_
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.nn.modules import module as _modules
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from opreg.core.tensors import PLAIN

Function = TypeVar("Function", bound=Callable[..., Any])

if torch.__version__ < "2.7":
    raise ImportError(f"opreg needs torch 2.7 or later, not {torch.__version__}")

_C: Any = torch._C
INDUCTOR = "torch._inductor.compile_fx"  # most of what `torch.compile` imports


def keyset(key: str) -> Any:
    return _C.DispatchKeySet(getattr(_C.DispatchKey, key))


def aten_overload(overload: str) -> Any:
    name, _, variant = overload.partition(".")
    return getattr(getattr(torch.ops.aten, name), variant or "default")


def exists(overload: str) -> bool:
    """Whether this PyTorch's dispatcher has the aten overload. TorchScript has some of its own."""
    return overload.replace(".", "_", 1).isidentifier() and _C._dispatch_has_kernel(
        f"aten::{overload}"
    )


def schema_of(overload: str) -> Any:
    name, _, variant = overload.partition(".")
    return _C._get_schema(f"aten::{name}", variant)


def parameters_of_op(overload: str) -> list[Any]:
    """Those of an overload such as `aten::add.Tensor`; none if the dispatcher lacks it."""
    name, _, variant = overload.partition(".")
    return _C._get_schema(name, variant).arguments if _C._dispatch_has_kernel(overload) else []


def ops_called_by(function: Callable[[], object]) -> list[Any]:
    """The overloads that are left once PyTorch has taken the composite ones apart."""
    called = []

    def note(op: Any, args: Any, kwargs: Any) -> Any:
        called.append(op)
        return op(*args, **kwargs)

    with Watching(note):
        function()
    return called


def qualified(overload: str) -> str:
    """Aten's overloads go without their namespace."""
    return overload if "::" in overload else f"aten::{overload}"


def _has_kernel(overload: str, key: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(qualified(overload), key))


def decomposes(overload: str) -> bool:
    """Whether the aten overload is made of others, on devices that have no kernel for it."""
    return _has_kernel(overload, "CompositeImplicitAutograd")


def is_composite(overload: str) -> bool:
    """Whether autograd sees through the aten overload, and so has no derivative for it."""
    return decomposes(overload) and not _has_kernel(overload, "Autograd")


def has_native_kernel(overload: str, key: str) -> bool:
    """Whether calls of the overload end in a kernel at this key, beneath autograd."""
    if decomposes(overload):
        return _has_kernel(overload, key)
    return bool(_C._dispatch_has_computed_kernel_for_dispatch_key(f"aten::{overload}", key))


def all_overloads() -> list[str]:
    return [name.removeprefix("aten::") for name in _C._dispatch_get_all_op_names()]


def aten_overloads() -> list[str]:
    return [name for name in all_overloads() if "::" not in name]


def has_own_kernel(overload: str, key: str) -> bool:
    """Whether one was registered for this very key, and not for all devices."""
    return _has_kernel(overload, key)


def varies_by_device(overload: str) -> bool:
    """Whether each device needs a kernel of its own for the overload."""
    has_some = _has_kernel(overload, "CPU") or _has_kernel(overload, "CUDA")
    return has_some and kernel_for_all_devices(overload) is None


def kernel_for_all_devices(overload: str) -> Callable[..., Any] | None:
    """What runs on a device that has no kernel of its own for the overload."""
    for key in ("CompositeExplicitAutograd", "CompositeImplicitAutograd"):
        if _has_kernel(overload, key):
            return partial(aten_overload(overload)._op_dk, getattr(_C.DispatchKey, key))
    return None


def pytorchs_decomposition(overload: str) -> Callable[..., Any] | None:
    """The overload in terms of others, as written for PyTorch's compilers."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(aten_overload(overload))


def opinfos() -> list[Any]:
    """PyTorch's own test cases for its ops. The import needs `expecttest`, and sets the seed."""
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def shares_storage(one: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(_C._is_alias_of(one, other))


def override(library: Any, overload: str, kernel: Callable[..., Any], key: str) -> None:
    """`library.impl`, even where Python code has registered a kernel. Torch 2.7 cannot ask that."""
    library.m.impl(overload, key, kernel, False)


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def hide_from_dynamo(function: Function) -> Function:
    """`torch.compiler.disable`, without its 2 µs a call and its import of all of Dynamo."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def _bits(*keys: str) -> int:
    return int(reduce(or_, map(keyset, keys)).raw_repr())


_UNUSUAL_TENSOR = ~reduce(
    or_,
    (
        _bits(device, f"Autograd{device}", f"Autocast{device}", "ADInplaceOrView")
        for device in ("CPU", "CUDA", "PrivateUse1")
    ),
)
_INTERCEPTED = ~_bits("BackendSelect", "ADInplaceOrView")


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it is a dense tensor in a device's memory, and no wrapper of another."""
    return not _C._dispatch_keys(tensor).raw_repr() & _UNUSUAL_TENSOR


def can_bypass_dispatcher(tensors: Iterable[Any]) -> bool:
    """Whether only reverse-mode autograd lies between a call on `tensors` and a device kernel.

    Not so for subclasses, sparse tensors and lazily negated or conjugated views, nor under
    dispatch modes, tracing, `torch.func` or forward-mode autograd.
    """
    for tensor in tensors:
        if type(tensor) not in PLAIN:
            return False
        if _C._dispatch_keys(tensor).raw_repr() & _UNUSUAL_TENSOR:
            return False
    intercepted = _C._dispatch_tls_local_include_set().raw_repr() & _INTERCEPTED
    return not intercepted and forward_ad._current_level < 0


def is_transforming() -> bool:
    """Whether `torch.func` or forward-mode autograd is active. Custom ops lose tangents there."""
    return bool(_C._are_functorch_transforms_active()) or forward_ad._current_level >= 0


def has_batched_gradient(tensors: Iterable[torch.Tensor]) -> bool:
    """As `is_grads_batched` makes them, with an older vmap that has no rule for most custom ops."""
    is_batched = _C._functorch.is_legacy_batchedtensor
    return not torch.compiler.is_compiling() and any(map(is_batched, tensors))


def is_bare(module: torch.nn.Module) -> bool:
    """Whether calling the module runs its class's `forward`, and no hook."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or _modules._global_forward_hooks
        or _modules._global_forward_pre_hooks
        or _modules._global_backward_hooks
        or _modules._global_backward_pre_hooks
    )


def code_of_module_call() -> Any:
    """It is on the stack while a module or its hooks run."""
    return torch.nn.Module._call_impl.__code__


CONTENTS = "_parameters", "_buffers", "_modules"  # the dicts in which a module holds those
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
# Those of every module's attributes that have no say in what a call does.
INERT_ATTRIBUTES = frozenset(
    name
    for name, value in vars(torch.nn.Module()).items()
    if isinstance(value, dict | set) and name not in (*_HOOKS, *CONTENTS)
)


def hooks_of(module: torch.nn.Module) -> list[Any]:
    return [hook for name in _HOOKS for hook in getattr(module, name).values()]


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    """By `module.compile()`."""
    return module._compiled_call_impl is not None


def is_replica(module: torch.nn.Module) -> bool:
    """One of those that `DataParallel` makes for each call."""
    return "_is_replica" in vars(module)


def flattened(tensors: list[torch.Tensor]) -> torch.Tensor:
    """One after another, by a loop in C++. A single tensor is not copied."""
    return _C._nn.flatten_dense_tensors(tensors)


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of a call of an aten overload, with its defaults."""
    defaults = {each.name: each.default_value for each in op._schema.arguments}
    return defaults | dict(zip(defaults, args)) | kwargs


def forward_hooks_of(module: torch.nn.Module | None) -> list[Any]:
    """Those before and after its forward. For `None`, those of every module."""
    if module is None:
        return [
            *_modules._global_forward_pre_hooks.values(),
            *_modules._global_forward_hooks.values(),
        ]
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own, by name."""
    return module._buffers


def intercept_calls(kind: Any, around: Callable[..., Any] | None) -> None:
    """Of a class of modules, or with `None` no longer. Dynamo would pass a `__call__` by."""
    if around is None:
        del kind._call_impl
    else:
        call = torch.nn.Module._call_impl
        kind._call_impl = lambda module, /, *args, **kwargs: around(call, module, args, kwargs)


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """By name. Reading one as an attribute takes a microsecond."""
    return module._modules


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own, by name."""
    return module._parameters


def cuda_shortcuts() -> tuple[Callable[..., torch.Tensor], Callable[[], int], Callable[[int], int]]:
    """What Inductor uses to allocate, and to get the current device and a raw stream."""
    return _C._dynamo.guards._empty_strided_cuda, _C._cuda_getDevice, _C._cuda_getCurrentRawStream


def cuda_stream_getter() -> int:
    """The address of `int32_t (int32_t device, void **stream)`, from PyTorch's C interface."""
    getter = ctypes.CDLL(_C.__file__).aoti_torch_get_current_cuda_stream
    return ctypes.cast(getter, ctypes.c_void_p).value or 0


def symmetric_empty(size: int, device: torch.device) -> torch.Tensor:
    """Bytes that the other ranks of a group can map."""
    from torch.distributed import _symmetric_memory

    return _symmetric_memory.empty(size, dtype=torch.uint8, device=device)


def symmetric_addresses(memory: torch.Tensor, group: Any) -> tuple[list[int], object]:
    """Map every rank's `symmetric_empty`: their addresses here, and what keeps them mapped."""
    from torch.distributed import _symmetric_memory

    handle: Any = _symmetric_memory.rendezvous(memory, group)
    peers = [handle.get_buffer(rank, memory.shape, memory.dtype) for rank in range(group.size())]
    # From a pool, `memory` may start past the beginning of what was mapped.
    offset = memory.data_ptr() - peers[group.rank()].data_ptr()
    return [peer.data_ptr() + offset for peer in peers], (handle, peers)


def constant_for_dynamo(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    function._dynamo_marked_constant = True
    return function


def group_named(name: str) -> Any:
    """The process group that has this `group_name`."""
    return _C._distributed_c10d._resolve_process_group(name)


def group_timeout(group: Any, device: torch.device) -> timedelta:
    """How long the group's collectives on `device` wait."""
    return group._get_backend(device).options._timeout


def keep_in_order(op: Any) -> None:
    """Forbid compilers to drop calls of the custom op, or to reorder those of such ops."""
    from torch._higher_order_ops import effects

    effects._register_effectful_op(op, effects._EffectType.ORDERED)


def keep_in_order_for_inductor(op: Any) -> None:
    """Call while tracing an op that is kept in order, by when Inductor is loaded if it is in use.

    Inductor (2.13, at least) files the edge between such ops under a buffer's name, and looks it
    up under an operation's. Its scheduler then swaps them, differently on each rank. It
    also misses such an op's `cudagraph_unsafe` tag.
    """
    lowering: Any = sys.modules.get("torch._inductor.lowering")
    if lowering is None or op in lowering.lowerings:
        return

    def lower(*args: Any) -> Any:
        graph = lowering.V.graph
        first = len(graph.operations)
        result = lowering.fallback_handler(op, add_to_fallback_set=False)(*args)
        for added in graph.operations[first:]:
            for previous in graph.effectful_ops.values():
                graph.additional_buffer_deps[added.get_operation_name()].add(previous.get_name())
        if torch.Tag.cudagraph_unsafe in op.tags:
            graph.disable_cudagraphs_reason = f"{op} cannot be captured"
        return result

    lowering.lowerings[op] = lower


def autograd_kernel(op: Any, backward: Any, setup_context: Any) -> Callable[..., Any]:
    """What `torch.library.register_autograd` would register. It takes the call's key set first."""
    from torch._library import autograd

    return autograd.make_autograd_impl(op, autograd.Info(backward, setup_context))


def ends_at_device(keys: Any) -> bool:
    """Whether nothing lies between autograd and the device's kernel, for a call of this key set."""
    return not keys.raw_repr() & _UNUSUAL_TENSOR & _INTERCEPTED


def intercepts_ops(kind: Any) -> bool:
    """Whether a subclass has a `__torch_dispatch__` or a `__torch_function__` of its own."""
    inherited = (
        _C._disabled_torch_function_impl,
        _C._disabled_torch_dispatch_impl,
        vars(torch.Tensor)["__torch_function__"].__func__,
    )
    hooks = kind.__torch_function__, kind.__torch_dispatch__
    return any(getattr(hook, "__func__", hook) not in inherited for hook in hooks)


def replicates_implicitly(dtensor: Any) -> bool:
    """Whether the class `DTensor` is under `implicit_replication()`."""
    return bool(dtensor._op_dispatcher._allow_implicit_replication)


# torch 2.7 cannot tell which hooks are saving tensors.
_top_hooks = getattr(_C._autograd, "_top_saved_tensors_default_hooks", None)


def pack_hook() -> Any:
    """The function that autograd hands each tensor that it saves now, or `None`."""
    hooks = _top_hooks and _top_hooks(False)
    return hooks and hooks[0]


def has_unknown_pack_hook() -> bool:
    """Whether there is a hook that `pack_hook` cannot name."""
    if _top_hooks is not None:
        return False
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def checkpoint_of(hook: Any) -> tuple[Any, bool]:
    """The non-reentrant checkpoint whose `pack_hook` this is, if any, and whether it recomputes."""
    hook = inspect.unwrap(hook)
    if getattr(hook, "__module__", None) != "torch.utils.checkpoint":
        return None, False
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), True
    return cells["frame"].cell_contents, False


def saved_under(checkpoint: Any) -> int | None:
    """How many tensors its forward has saved so far, if a recomputation stops at the last one."""
    return len(checkpoint.weak_holders) if checkpoint.early_stop else None


def wrap_recomputation(checkpoint: Any, around: Callable[..., Any]) -> None:
    """Of what `checkpoint_of` gave."""
    wrap(checkpoint, "recompute_fn", around)


def is_attention_chosen() -> bool:
    """Whether PyTorch's flags, which `sdpa_kernel` sets, rule out a kernel other than cuDNN's."""
    return not (
        _C._get_flash_sdp_enabled()
        and _C._get_mem_efficient_sdp_enabled()
        and _C._get_math_sdp_enabled()
        and _C._get_overrideable_sdp_enabled()
    )


def is_attention_patched() -> bool:
    return torch.nn.functional.scaled_dot_product_attention is not _attention


_attention = _C._nn.scaled_dot_product_attention


def hollow_tensor(kind: Any, shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """A tensor of that subclass with no memory, whose every op goes to `__torch_dispatch__`."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def is_inside_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def version_of(tensor: torch.Tensor) -> int:
    """Counts writes in place, but not those through `.data` or by a fused optimizer."""
    return tensor._version


def assert_in_graph(condition: torch.Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def reshards_after_forward(module: Any) -> bool:
    """Whether FSDP2 frees the module's own group of parameters as soon as its call ends."""
    if not hasattr(module, "_get_fsdp_state"):
        return False
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return any(group is not None and group._reshard_after_forward for group in groups)


def is_compiler_looking() -> bool:
    """Whether the caller is Dynamo's own code, and not code that it has compiled."""
    return torch._guards.CompileContext.try_get() is not None


def as_plain_tensors() -> Any:
    """A context in which no subclass's `__torch_function__` is called."""
    return _C.DisableTorchFunctionSubclass()


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Replace a function by `around`, which gets it as a first argument."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def wrap_clipping(total_norm: Callable[..., Any], clip_with_norm: Callable[..., Any]) -> None:
    """The two halves of `clip_grad_norm_`, which looks them up at each call."""
    utils = torch.nn.utils
    for name, around in ("get_total_norm", total_norm), ("clip_grads_with_norm_", clip_with_norm):
        wrap(utils.clip_grad, f"_{name}", around)
        setattr(utils, name, getattr(utils.clip_grad, f"_{name}"))


def wrap_unscaling(around: Callable[..., Any]) -> None:
    """The step of `GradScaler` that takes an optimizer, and gives each device's overflow flag."""
    wrap(torch.amp.GradScaler, "_unscale_grads_", around)


def convert(module: torch.nn.Module, fn: Callable[..., Any], recurse: bool) -> torch.nn.Module:
    """What `to`, `half` and `to_empty` do, whether or not it is intercepted."""
    return type(module)._apply(module, fn, recurse)


def intercept_conversions(module: torch.nn.Module, function: Callable[..., Any]) -> None:
    vars(module)["_apply"] = function


def set_gradient_hook(leaf: torch.Tensor, hook: Callable[..., Any]) -> None:
    """Register `hook` in place of any of its class, even if the tensor is frozen for now."""
    tracked = leaf.requires_grad
    leaf.requires_grad_(True).register_hook(hook)
    hooks: Any = leaf._backward_hooks
    for key in [key for key, each in hooks.items() if type(each) is type(hook)][:-1]:
        del hooks[key]
    leaf._backward_hooks = hooks  # `swap_tensors` leaves them listed, but not attached
    leaf.requires_grad_(tracked)


def has_gradient_hook(leaf: torch.Tensor, kind: type) -> bool:
    return any(type(hook) is kind for hook in (leaf._backward_hooks or {}).values())


def backward_pass_id() -> int:
    return _C._current_graph_task_id()


def keeps_graph() -> bool:
    """Whether the backward pass that is running has `retain_graph`."""
    return bool(_C._autograd._get_current_graph_task_keep_graph())


def after_backward(function: Callable[[], Any]) -> None:
    """Call it at the end of the backward pass that is running."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def hide_from_ddp(ddp: Any, tensors: Container[torch.Tensor]) -> None:
    """For a wrapper that is being made, and has the tensors' names in `parameters_to_ignore`."""
    for parameter in ddp._module_parameters:
        if parameter in tensors:
            parameter._ddp_ignored = True
    ddp._module_parameters = [each for each in ddp._module_parameters if each not in tensors]


def hide_from_fsdp(module: torch.nn.Module, hidden: bool) -> None:
    """FSDP passes over a module that says it is under `replicate`."""
    from torch.distributed._composable.contract import REGISTRY_KEY, RegistryItem

    registry = vars(module).setdefault(REGISTRY_KEY, {})
    registry["replicate"] = RegistryItem()
    if not hidden:
        del registry["replicate"]


def fully_sharded_modules() -> list[torch.nn.Module]:
    """Every module that `fully_shard` has been applied to."""
    states = sys.modules.get("torch.distributed._composable_state")
    modules = list(states._module_state_mapping) if states else []
    return [module for module in modules if hasattr(type(module), "_get_fsdp_state")]


def fsdp_averaging(root: torch.nn.Module) -> tuple[Any, float | None]:
    """The mesh of the first parameters that FSDP2 manages in `root`, and any divisor set there."""
    for module in root.modules():
        if hasattr(type(module), "_get_fsdp_state"):
            state = module._get_fsdp_state()  # type: ignore[operator]
            groups = getattr(state, "_fsdp_param_groups", None)  # earlier versions have one
            for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
                return group.mesh_info.mesh, getattr(group, "gradient_divide_factor", None)
    return None, None


def attention_schemas() -> dict[Any, str]:
    """Of the ops beneath `scaled_dot_product_attention`, with no namespace."""
    kinds = "flash_attention efficient_attention cudnn_attention flash_attention_for_cpu"
    names = [f"_scaled_dot_product_{kind}" for kind in kinds.split()]
    return {aten_overload(name): str(schema_of(name)).removeprefix("aten::") for name in names}


class Watching(TorchDispatchMode):
    """Hands each op of this thread, with its `args` and `kwargs`, to a function that calls it."""

    def __init__(self, call: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.call = call

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(op, args, kwargs or {})


def map_leaves(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """The lists, tuples and dicts again, with the function's result for each `kind` in them."""
    return _pytree.tree_map_only(kind, function, tree)


def written_by(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that the overload changes in place."""
    given, parameters = named_arguments(op, args, kwargs), op._schema.arguments
    return [given[it.name] for it in parameters if it.alias_info and it.alias_info.is_write]


def forbids_compiling(function: Any) -> bool:
    """Whether it is the wrapper of `torch.compiler.disable`, or PyTorch's own lazy one."""
    file = getattr(function, "__globals__", {}).get("__name__")
    is_dynamos = file == "torch._dynamo.eval_frame" and hasattr(function, "_torchdynamo_disable")
    return is_dynamos or file == "torch._compile"


def has_foreign_mode() -> bool:
    """Whether a dispatch mode, or a function mode other than a default device, sees the calls."""
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    has_own = any(type(mode).__module__ != "torch.utils._device" for mode in modes)
    return has_own or bool(_C._len_torch_dispatch_stack())


def abandon_capture(device: torch.device, pool: Any) -> None:
    """A `capture_end` that fails may leave the allocator waiting for it, and so unable to free."""
    if device.type == "cuda":
        with suppress(RuntimeError):  # it was not waiting
            end = getattr(_C, "_cuda_endAllocateToPool", None)
            (end or _C._cuda_endAllocateCurrentStreamToPool)(device.index, pool)
            _C._cuda_releasePool(device.index, pool)


@contextmanager
def synchronizing_waits(patience: float = 60) -> Iterator[None]:
    """Hold back other threads that synchronize the device, which fails during a capture.

    `patience` is in seconds, in case this thread is waiting for the other.
    """
    over, owner = threading.Event(), threading.get_ident()

    def later(synchronize: Callable[..., Any], *args: Any) -> Any:
        if threading.get_ident() != owner:
            over.wait(patience)
        return synchronize(*args)

    names = "_cuda_synchronize", "_accelerator_synchronizeDevice"
    usual = {name: getattr(_C, name) for name in names if hasattr(_C, name)}
    try:
        vars(_C).update({name: partial(later, each) for name, each in usual.items()})
        yield
    finally:
        vars(_C).update(usual)
        over.set()


@constant_for_dynamo
def is_exporting() -> bool:
    """Dynamo, in torch 2.11 at least, takes `torch.compiler.is_exporting()` to be always true."""
    return torch.compiler.is_exporting()


def sdpa_switches() -> tuple[bool, ...]:
    """What `sdpa_kernel` sets. The last has no public name."""
    cuda = torch.backends.cuda
    usual = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    return *usual, cuda.math_sdp_enabled(), torch._C._get_overrideable_sdp_enabled()
