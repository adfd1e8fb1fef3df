"""The steps of `nn.LSTM` and `nn.GRU`. PyTorch asks every accelerator for them as single ops.

Their last result is for a native backward pass, which autograd does without here.
"""

from __future__ import annotations

from torch import Tensor

from opreg.runtime.bare.rules.table import COMPOSITES, rule


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@rule("_thnn_fused_lstm_cell", table=COMPOSITES)
def lstm_cell(
    of_input: Tensor,
    of_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    gates = _biased(of_input, input_bias) + _biased(of_hidden, hidden_bias)
    admit, retain, candidate, emit = gates.chunk(4, 1)
    cell = retain.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


@rule("_thnn_fused_gru_cell", table=COMPOSITES)
def gru_cell(
    of_input: Tensor,
    of_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    reset, retain, candidate = _biased(of_input, input_bias).chunk(3, 1)
    its_reset, its_retain, its_candidate = _biased(of_hidden, hidden_bias).chunk(3, 1)
    candidate = (candidate + (reset + its_reset).sigmoid() * its_candidate).tanh()
    return candidate + (retain + its_retain).sigmoid() * (hidden - candidate), hidden.new_empty(0)
