"""Compare an op that works on rows with PyTorch in fp64."""

import torch

FP64 = torch.float64


def widened(value):
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return value.double() if is_float else FP64 if isinstance(value, torch.dtype) else value


def assert_close(result, native, precise):
    """Laid out as `native`, and within rounding of `precise`."""
    assert (result.dtype, result.shape) == (native.dtype, native.shape)
    assert result.stride() == native.stride()
    if not result.is_floating_point():
        assert torch.equal(result, native)
        return
    scale = precise.nan_to_num(0, 0, 0).abs().max().item()
    slack = 1e-12 if result.dtype == FP64 else 2e-5
    rtol, atol = (
        torch.finfo(result.dtype).eps + slack,
        slack * scale + torch.finfo(result.dtype).tiny,
    )
    torch.testing.assert_close(result.double(), precise, rtol=rtol, atol=atol, equal_nan=True)


def check(rig, function, *args, shape_class=None, **options):
    ours = rig.run(lambda: function(*args), shape_class, **options)
    answers = ours, function(*args), function(*map(widened, args))
    for each in zip(*answers, strict=True) if isinstance(ours, tuple) else [answers]:
        assert_close(*each)
    return ours
