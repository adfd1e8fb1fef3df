"""Ops that work on rows, along any dim. `docs/reductions.md` describes them."""

from opreg.operators.reductions.cumsum import plan_cumsum
from opreg.operators.reductions.norm import plan_layer_norm, plan_rms_norm
from opreg.operators.reductions.norm_backward import (
    plan_layer_norm_backward,
    plan_rms_norm_backward,
)
from opreg.operators.reductions.reduce import (
    plan_amax,
    plan_amin,
    plan_argmax,
    plan_argmin,
    plan_mean,
    plan_sum,
)
from opreg.operators.reductions.softmax import (
    log_softmax,
    log_softmax_backward,
    softmax,
    softmax_backward,
)
from opreg.operators.reductions.topk import plan_topk

__all__ = [
    "log_softmax",
    "log_softmax_backward",
    "plan_amax",
    "plan_amin",
    "plan_argmax",
    "plan_argmin",
    "plan_cumsum",
    "plan_layer_norm",
    "plan_layer_norm_backward",
    "plan_mean",
    "plan_rms_norm",
    "plan_rms_norm_backward",
    "plan_sum",
    "plan_topk",
    "softmax",
    "softmax_backward",
]
