"""The portable moe_sum, except where this chip has a better way."""

import triton
import triton.language as tl

from opreg import plugin

SHARED = plugin.portable_op("moe_sum")


@triton.jit(do_not_specialize=["hidden"])
def add_pairs(input, out, hidden, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    for start in range(0, hidden, BLOCK):
        at = start + tl.arange(0, BLOCK)
        first = tl.load(input + 2 * token * hidden + at, at < hidden).to(tl.float32)
        second = tl.load(input + (2 * token + 1) * hidden + at, at < hidden).to(tl.float32)
        tl.store(out + token * hidden + at, first + second + 0.0, at < hidden)  # a sum starts at +0


@plugin.override(SHARED)
def plan(target, input, *, out=None):
    shared = SHARED.plan(target, input, out=out)
    if shared.shape_class == "any_k":
        raise plugin.Decline("Acme's own reduction is faster past top-8")
    is_dense = input.contiguous and shared.result.contiguous
    if shared.shape_class != "top2" or input.shape[1] != 2 or not is_dense:
        return shared
    (tokens, _, hidden), block = input.shape, target.config("top2")["BLOCK"]
    launch = plugin.launch(add_pairs, tokens, input, shared.result, hidden, BLOCK=block)
    return shared._replace(launches=(launch,))
