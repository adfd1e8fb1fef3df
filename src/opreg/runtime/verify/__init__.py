"""`verify=True`: run native beside each call that a kernel takes, and report what differs."""

from opreg.runtime.verify.findings import MismatchWarning, tally
from opreg.runtime.verify.verifier import Verifier

__all__ = ["MismatchWarning", "Verifier", "tally"]
