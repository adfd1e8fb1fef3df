"""Put a Triton kernel of your own under `torch.nn.functional.softshrink`."""

import torch
import triton
import triton.language as tl

import opreg
from opreg import plugin


@triton.jit(do_not_specialize=["count"])  # so that a new length compiles nothing
def softshrink_kernel(input, out, count, lambd, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(input + at, at < count).to(tl.float32)
    shrunk = tl.where(x > lambd, x - lambd, tl.where(x < -lambd, x + lambd, x * 0))
    tl.store(out + at, shrunk, at < count)


@plugin.op("softshrink", settings={"BLOCK": (2048, 1024, 4096)}, native_below=2**20)
def softshrink(target, input, lambd=0.5):
    if not input.contiguous or input.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise plugin.Decline("the input is strided, or of another dtype")
    if not 0 <= lambd <= torch.finfo(input.dtype).max:
        raise plugin.Decline("lambd is out of range")  # so that the error is PyTorch's own
    config, result = target.config("any"), plugin.dense_like(input, input.shape)
    if input.numel == 0:
        return plugin.Plan(result)
    grid = triton.cdiv(input.numel, config["BLOCK"])
    launch = plugin.launch(
        softshrink_kernel, grid, input, result, input.numel, float(lambd), **config
    )
    return plugin.Plan(result, (launch,), size=input.numel * input.dtype.itemsize)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(512, 1024, device=device, requires_grad=True)
    expected = torch.nn.functional.softshrink(x, 0.25)
    with opreg.use(include=["softshrink"], simulate=device == "cpu"), opreg.record() as log:
        result = torch.nn.functional.softshrink(x, 0.25)
    torch.testing.assert_close(result, expected)
    # The gradient is still PyTorch's.
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (result, expected)))
    print(log)
