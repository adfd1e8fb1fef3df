"""Another vendor's kernels, compiled for the NVIDIA card that is present.

This shows races and sizes that the interpreter cannot, and runs the launcher that the vendors use.
"""

from dataclasses import replace

from opreg.runtime.detect import known_backends
from opreg.runtime.profile import _vendor_files


def borrow_gpu(vendor, asserts=True):
    backend = known_backends()[vendor]

    def open_device(device):
        from opreg.core.jit_device import JitDevice

        simulated = backend.simulate()
        # A block that is meant for one large core needs many warps here.
        limits = replace(simulated.limits, launch_options={"num_warps": 16})
        limits = replace(limits, asserts=asserts, contiguous_results=False)
        return JitDevice(device, simulated.name, limits)

    borrowed = replace(
        backend,
        name=f"{vendor}-on-gpu" if asserts else f"{vendor}-with-flags",
        device_type="cuda",
        dispatch_key="CUDA",
        probe=known_backends()["nvidia"].probe,
        open=open_device,
        proven=True,  # so that a wrong result fails a test, and is not quietly retired
        refuse=None,
    )
    known_backends()[borrowed.name] = borrowed
    _vendor_files(borrowed).extend(_vendor_files(backend))
    return borrowed.name
