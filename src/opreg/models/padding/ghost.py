"""A copy of a module on the meta device, whose stock code can be run and changes nothing."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from opreg.core.tensors import PLAIN
from opreg.core.torch_private import children_of, fully_sharded_modules, parameters_of
from opreg.models.contained import outside_name
from opreg.models.interfaced import Interfaced
from opreg.models.linear import adapted_by
from opreg.models.lora import Lora
from opreg.models.moe import Experts
from opreg.models.padding.rowwise import BATCH, LENGTH
from opreg.models.padding.state import PLAIN_VALUES, is_config, need_unwatched
from opreg.models.stock import Unknown, is_own, names_in, watch
from opreg.models.swap import swap_of

_LIBRARIES = ("torch.", "transformers.", "kernels.", "peft.")
_UNRUNNABLE = ("torch.distributed.fsdp", "torch.nn.parallel", "torch.jit")
_BLANK = vars(nn.Module()).keys()
# What transformers would take for done, or has no use without gradients.
_RESET = {"_output_capturing_hooks_installed": False, "gradient_checkpointing": False}


class Ghosts:
    """Copies of modules, each made once. Raises `Unknown` for one that cannot be vouched for."""

    def __init__(self, root: nn.Module, training: bool | None) -> None:
        self.training, self.is_sharded = training, bool(fully_sharded_modules())
        self.names: dict[nn.Module, str] = {}
        self.follows_longest = False  # whether a rotary embedding depends on the greatest position
        self._kinds: dict[type, type] = {}
        made = {module: self._copy(module, name) for name, module in root.named_modules()}
        for module, ghost in made.items():
            children = children_of(module).items()
            children_of(ghost).update({name: made.get(child) for name, child in children})
        self.root = made[root]
        self.adapters_draw = False
        for module, ghost in made.items():
            if isinstance(swap_of(type(module)), Lora) and adapted_by(module):
                self._hush(children_of(ghost)["lora_dropout"])

    def _hush(self, dropouts: nn.Module) -> None:
        """A fused adapter's dropout draws for the padded batch, and takes its own rows of that."""
        self.adapters_draw |= any(it.training and getattr(it, "p", 0) for it in dropouts.children())
        dropouts.eval()

    def _copy(self, module: Any, name: str) -> nn.Module:
        try:
            if name:
                need_unwatched(module)
            ghost: nn.Module
            if _is_4_bit(type(module)):
                ghost = _Linear(module.out_features, module.in_features)
            else:
                ghost = self._fill(object.__new__(self._stock_class(type(module))), module)
        except Unknown as reason:
            raise Unknown(f"{name or 'it'} {reason}") from None
        self.names[ghost] = name
        return ghost

    def _stock_class(self, kind: type) -> Any:
        if kind not in self._kinds:
            layers = (each for each in kind.__mro__ if issubclass(each, nn.Module))
            self._kinds[kind] = stock = next(each for each in layers if swap_of(each) is None)
            if stock.forward.__module__.startswith(_UNRUNNABLE):
                raise Unknown(f"is wrapped in {stock.__name__}")
            _need_contained_methods(stock)
        return self._kinds[kind]

    def _fill(self, ghost: Any, module: Any) -> Any:
        nn.Module.__init__(ghost)
        is_known = type(ghost).__module__.startswith(_LIBRARIES)
        for name, value in vars(module).items():
            if name not in _BLANK and name != "forward":
                vars(ghost)[name] = _RESET.get(name, self._value(value, is_known))
        parameters_of(ghost).update(self._value(parameters_of(module), is_known))
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            ghost.register_buffer(name, self._value(buffer, is_known))
        ghost.training = module.training if self.training is None else self.training
        swap = swap_of(type(module))
        if isinstance(swap, Interfaced) and swap.holds(module):
            ghost.forward = partial(swap.interfaced, ghost)
        elif isinstance(swap, Experts) and swap.holds(module):
            ghost.forward = _experts
        elif hasattr(ghost, "rope_type") and hasattr(ghost, "original_max_seq_len"):
            self._fix_frequencies(ghost)
        return ghost

    def _fix_frequencies(self, rotary: Any) -> None:
        """transformers' decorator would read the greatest position, and nothing else."""
        kinds = rotary.rope_type
        if any(name in str(kinds) for name in ("dynamic", "longrope")):
            self.follows_longest = True
            by_layer = isinstance(kinds, dict)
            rotary.rope_type = dict.fromkeys(kinds, "default") if by_layer else "default"

    def _value(self, value: Any, is_known: bool) -> Any:
        if isinstance(value, PLAIN_VALUES) or is_config(value):
            return value
        if isinstance(value, Tensor):
            kind = type(value).__name__
            if type(value) not in PLAIN and not (kind == "DTensor" and self.is_sharded):
                raise Unknown(f"holds a {kind}")
            return torch.empty(value.shape, dtype=value.dtype, device="meta")
        if type(value) is dict:
            return {name: self._value(each, is_known) for name, each in value.items()}
        if type(value) in (list, tuple, set):
            return type(value)(self._value(each, is_known) for each in value)
        function = value.func if isinstance(value, partial) else value
        if inspect.isroutine(function):
            _need_contained(function)
        elif not (is_known or type(value).__module__.startswith(_LIBRARIES)):
            raise Unknown(f"holds a {type(value).__name__}, which opreg cannot follow")
        return value


def _is_4_bit(kind: Any) -> bool:
    """QLoRA's layer rounds its weights alone. The 8-bit one looks for outliers over all tokens."""
    is_known = is_own(kind.forward, "bitsandbytes.nn.modules")
    return is_known and kind.forward.__qualname__ == "Linear4bit.forward"


class _Linear(nn.Module):
    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, x.new_empty(self.shape))


def _experts(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Their loop cannot run without values. It has been compared with what they declare."""
    if any(each.shape[0].__index__() != BATCH * LENGTH for each in (hidden_states, top_k_index)):
        raise Unknown("gives its experts something other than a row for each token")
    return torch.empty_like(hidden_states)


def _need_contained_methods(kind: type) -> None:
    methods = ["forward"]
    for name in methods:
        for *_, function in watch(kind, name):
            _need_contained(function)
        named = [each for each in names_in(getattr(kind, name)) if each not in methods]
        methods += [each for each in named if inspect.isfunction(getattr(kind, each, None))]


def _need_contained(function: Any) -> None:
    """Each wrapper counts, whoever's code it wraps."""
    function = getattr(function, "__func__", function)
    while inspect.isfunction(function):
        if not function.__globals__.get("__name__", "").startswith(_LIBRARIES):
            if hasattr(function, "__wrapped__"):
                raise Unknown(f"has had its {function.__name__} replaced")
            if name := outside_name(function):
                raise Unknown(f"uses {name}, which opreg cannot follow")
        function = getattr(function, "__wrapped__", None)
