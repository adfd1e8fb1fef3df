"""What attention should give, worked out query by query in fp64, and masks as models make them."""

from math import inf

import torch

# Allowed errors, as shares of a result's largest element.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
SMALL_TILES = {"ROWS": 32, "KEYS": 16, "keys_ROWS": 16, "keys_KEYS": 32}


def heads(rig, *shape, dtype=torch.float32):
    """As views of a projection are."""
    batches, count, tokens, size = shape
    return rig.random(batches, tokens, count, size, dtype=dtype).transpose(1, 2).requires_grad_()


def seen_keys(batches, queries, keys, causal=False, window=None, **bounds):
    seen = torch.zeros(batches, 1, queries, keys, dtype=torch.bool)
    listed = {name: each.tolist() for name, each in bounds.items()}
    for batch in range(batches):
        first = listed.get("key_starts", [0] * batches)[batch]
        spans = [(0, queries, first, listed.get("key_lengths", [keys] * batches)[batch])]
        if starts := listed.get("cu_seqlens"):
            key_starts = listed.get("cu_seqlens_k", starts)
            spans = zip(starts, starts[1:], key_starts, key_starts[1:])
        for begin, end, key_begin, key_end in spans:
            for query in range(begin, end):
                position = key_end - (end - query)
                for key in range(max(key_begin, 0), key_end):
                    is_near = window is None or abs(position - key) < window
                    seen[batch, 0, query, key] = is_near and (key <= position or not causal)
    return seen


def expected(q, k, v, mask=None, *, scale=None, softcap=None, sinks=None, **band):
    seen = seen_keys(len(q), q.shape[2], k.shape[2], **band).to(q.device)
    k, v = (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q.double() @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None and mask.dtype == torch.bool:
        seen = seen & mask
    elif mask is not None:
        scores, seen = scores + mask.double(), seen & (mask != -inf)
    scores = scores.masked_fill(~seen, -inf)
    sink = (
        torch.where(seen.any(3, keepdim=True), -inf, 0) if sinks is None else sinks.view(-1, 1, 1)
    )
    logits = torch.cat([scores, sink.double().expand(*scores.shape[:3], 1)], 3)
    return logits.softmax(3)[..., :-1] @ v


def with_gradients(function, *args, **kwargs):
    """The result, and the gradient of each tensor that wants one."""
    out = function(*args, **kwargs)
    tensors = [each for each in (*args, *kwargs.values()) if getattr(each, "requires_grad", False)]
    generator = torch.Generator().manual_seed(0)
    grad = (torch.randint(-9, 9, out.shape, generator=generator) / 8).to(out)
    return out.detach(), *torch.autograd.grad(out, tensors, grad)


def assert_close(found, wanted, dtype=None):
    assert len(found) == len(wanted)
    for number, (ours, theirs) in enumerate(zip(found, wanted)):
        allowed = TOLERANCES[dtype or found[0].dtype] * max(theirs.abs().max().item(), 1)
        assert ours.shape == theirs.shape
        assert (ours.double() - theirs).abs().max() <= allowed, f"result {number}"


def mask_of(kind, tokens, device="cpu"):
    """Boolean, for a batch of two."""
    key = torch.arange(tokens, device=device)
    query, lengths = (
        key[:, None],
        torch.tensor([tokens, tokens // 3], device=device).view(2, 1, 1, 1),
    )
    seen = {
        "padded": key < lengths,
        "left-padded": key >= tokens - lengths,
        "packed": (key >= lengths // 2) == (query >= lengths // 2),
        "holed": (query - key < lengths // 4) | (key < 3),
    }[kind]
    return seen & (key <= query)


def tiled(config_file, **settings):
    """A config file with these settings for every op that takes them."""
    forward = {name: value for name, value in settings.items() if not name.startswith("keys_")}
    backward = {name: value for name, value in settings.items() if name != "fixed_order"}
    ops = {name: {"*": {"config": forward}} for name in ("attention", "sdpa")}
    ops |= {f"{name}_backward": {"*": {"config": backward}} for name in ops}
    return config_file(ops, version=2)
