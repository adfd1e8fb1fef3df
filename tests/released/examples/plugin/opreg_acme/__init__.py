"""An opreg back end for an imaginary vendor, whose `torch_acme` adds `torch.acme`."""

from pathlib import Path

import torch

from opreg import plugin

LIMITS = plugin.Limits(cores=8, lacks=frozenset({torch.float64}))

BACKEND = plugin.Backend(
    name="acme",
    package=__name__,
    device_type="acme",
    dispatch_key="PrivateUse1",
    probe=lambda: plugin.probe_extension("torch_acme", "acme"),
    open=lambda device: plugin.triton_device(device, "Acme One", LIMITS),
    simulate=lambda: plugin.simulated_device("Acme One", LIMITS),
    configs=Path(__file__).with_name("configs"),
)
