"""The portable kernels under the interpreter: what `simulate=True` runs with no accelerator."""

from opreg.core.backend import Backend, Evidence
from opreg.core.device import Device, Limits


def _simulate() -> Device:
    from opreg.core.interpreter import SimulatedDevice

    return SimulatedDevice("Triton interpreter", Limits(cores=1))


BACKEND = Backend(
    name="portable",
    package=__name__,
    device_type="cpu",
    dispatch_key="CPU",
    probe=lambda: Evidence(False, "runs only with simulate=True"),
    open=lambda _: _simulate(),
    simulate=_simulate,
)
