"""The chip is imaginary, so its kernels run under Triton's interpreter."""

from opreg import plugin
from opreg_toy import LIMITS


def load(launch: plugin.Launch):
    interpret = plugin.simulated_device("Toy One", LIMITS).load(launch)

    def run(grid, words):
        try:
            interpret(grid, words)
        except plugin.Decline as failed_assertion:
            raise IndexError(str(failed_assertion)) from None

    return run
