"""Whether a layer's code computes a formula: by its steps, and then by its numbers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, ClassVar

import torch
from torch import Tensor

from opreg.models.stock import Unknown
from opreg.models.tracing import MODES, Call, Reads, Tape, View, trace

DIFFERS = "it computes something that opreg has no fused form of"
Random = Callable[..., Tensor]  # of a shape
Example = tuple[dict[str, Any], tuple[Any, ...]]  # a module's attributes, and its arguments


class Formula:
    """What a fused form computes, in plain PyTorch."""

    # Whether casts may fall elsewhere in the stock code, as the kernel computes in fp32 throughout.
    rounds_once: ClassVar[bool] = False
    has_gradients: ClassVar[bool] = True

    def references(self) -> list[Callable[..., Any]]:
        """The ways to write it. Each takes the module, then the module's arguments."""
        raise NotImplementedError

    def calls(self, tape: Tape) -> list[Call]:
        """The arguments to trace with."""
        return [((tape.input("x"),), {})]

    def symbols(self, tape: Tape) -> dict[str, Any]:
        """The module's attributes that it may only pass on."""
        return {}

    def traceable(self, function: Any, tape: Tape) -> Any:
        return function

    def example(self, module: Any, values: Random, weights: Random) -> Example | None:
        """What to probe with. A layer that only connects other layers has no numbers to compare."""
        return None

    def compare(self, function: Any, module: Any, reads: Reads) -> Reads:
        """Raises `Unknown`, or returns the attributes that `function` read and the formula did not.

        All that either read is added to `reads`.
        """
        theirs: Reads = {}
        try:
            first = self._trace(function, module, theirs, *MODES[0])
            for reference in self.references():
                ours: Reads = {}
                try:
                    is_same = self._trace(reference, module, ours, *MODES[0]) == first and all(
                        self._trace(function, module, theirs, *mode)
                        == self._trace(reference, module, ours, *mode)
                        for mode in MODES[1:]
                    )
                except Unknown:
                    is_same = False
                reads |= ours
                if is_same and ours.keys() <= theirs.keys():
                    self.probe(function, reference, module, {})
                    return {path: value for path, value in theirs.items() if path not in ours}
        finally:
            reads |= theirs
        raise Unknown(DIFFERS)

    def _trace(
        self, function: Any, module: Any, reads: Reads, dtype: Any, training: bool, grad: bool
    ) -> list[Any]:
        tape = Tape(dtype, self.rounds_once)

        def call(*args: Any, **kwargs: Any) -> Any:
            view = View(module, {"training": training} | self.symbols(tape), tape, reads)
            return self.traceable(function, tape)(view, *args, **kwargs)

        with torch.inference_mode(False), torch.set_grad_enabled(grad and self.has_gradients):
            return trace(tape, call, partial(self.calls, tape))

    def probe(self, function: Any, reference: Any, module: Any, reads: Reads) -> None:
        """Outputs, their dtypes and gradients, on small tensors of the CPU."""
        floats = torch.float32, torch.bfloat16
        for dtypes in product(floats, floats) if self.rounds_once else [floats[:1] * 2]:
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                torch.autocast("cpu", enabled=False),
            ):
                found, expected = (
                    self._run(each, module, reads, dtypes) for each in (function, reference)
                )
            error = 0.05 if torch.bfloat16 in dtypes else 1e-4
            if len(found) != len(expected) or not all(
                map(partial(_is_near, error), found, expected)
            ):
                raise Unknown("its numbers or their dtype differ from those of its fused form")

    def _run(
        self, function: Any, module: Any, reads: Reads, dtypes: tuple[torch.dtype, ...]
    ) -> list[Any]:
        generator, leaves = torch.Generator().manual_seed(0), []

        def random(dtype: torch.dtype, *shape: int) -> Tensor:
            made = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
            leaves.append(made.to(dtype).requires_grad_(self.has_gradients))
            return leaves[-1]

        example = self.example(module, *(partial(random, dtype) for dtype in dtypes))
        if example is None:
            return []
        try:
            result = function(View(module, example[0], None, reads), *example[1])
            outputs = [*result] if isinstance(result, tuple) else [result]
            if tracked := [each for each in outputs if each.requires_grad]:
                grads = [random(each.dtype, *each.shape).detach() for each in tracked]
                outputs += torch.autograd.grad(tracked, leaves, grads, materialize_grads=True)
        except Exception as error:
            if dtypes[0] is dtypes[1]:
                raise Unknown("it fails on a small example") from error
            return []  # a matmul takes only one dtype
        return outputs


def _is_near(error: float, found: Tensor, expected: Tensor) -> bool:
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return False
    return bool((found.float() - expected.float()).norm() <= error * expected.float().norm())
