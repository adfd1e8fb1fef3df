"""Another vendor's kernels, compiled for the NVIDIA card that is present.

This shows races and sizes that the interpreter cannot, and runs the launcher that the vendors use.
"""

from dataclasses import replace

from opreg.runtime.detect import known_backends
from opreg.runtime.profile import _vendor_files


def borrow_gpu(vendor):
    backend = known_backends()[vendor]

    def open_device(device):
        from opreg.core.jit_device import JitDevice

        class Borrowed(JitDevice):
            def load(self, launch):
                # A block that is meant for one large core needs many warps here.
                constants = launch.constants | {"num_warps": 16}
                return super().load(launch._replace(constants=constants))

        simulated = backend.simulate()
        return Borrowed(device, simulated.name, simulated.limits)

    borrowed = replace(
        backend,
        name=f"{vendor}-on-gpu",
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
