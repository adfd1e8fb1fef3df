"""What the configs come to on cards that are not present."""

from dataclasses import replace
from functools import cache

import torch

from opreg.runtime.detect import known_backends
from opreg.runtime.profile import profile_for

H100 = ("NVIDIA H100 80GB HBM3", "sm_90")
H200 = ("NVIDIA H200", "sm_90")
H20 = ("NVIDIA H20", "sm_90")
A100 = ("NVIDIA A100-SXM4-80GB", "sm_80")


@cache
def backend_with(card):
    nvidia = known_backends()["nvidia"]

    def simulate():
        device = nvidia.simulate()
        device.name, device.architecture = card
        return device

    return replace(nvidia, simulate=simulate)


def entries_on(card, op, configs=None):
    profile = profile_for(backend_with(card), True, False, configs)
    return profile.target(profile.ops[op], torch.device("cpu")).entries


def running(entries):
    """The classes whose kernels run at some size."""
    return {name for name, entry in entries.items() if entry.use == "kernel"}
