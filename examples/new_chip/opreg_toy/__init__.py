"""An opreg back end for a chip that has memory and a Triton compiler, and no kernels.

`device.py` is all that PyTorch knows of the chip, and `compiler.py` stands in for its Triton.
"""

import torch

from opreg import plugin

LIMITS = plugin.Limits(cores=1)


def open_card(device: torch.device) -> plugin.Device:
    from opreg_toy.compiler import load

    card = plugin.triton_device(device, "Toy One", LIMITS)
    card.load = load  # leave this out where Triton has a driver for your chip
    return card


BACKEND = plugin.Backend(
    name="toy",
    package=__name__,
    device_type="toy",
    dispatch_key="PrivateUse1",
    probe=lambda: plugin.probe_extension("opreg_toy.device", "toy"),
    open=open_card,
    simulate=lambda: plugin.simulated_device("Toy One", LIMITS),
    bare=True,
)
