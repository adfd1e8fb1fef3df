"""Tell a call that the gate serves from one that reaches Python."""

import sys

from opreg.runtime.router import Router


def entries(call, entrance=Router.answer):
    """How often `call` gets from the gate into Python."""
    frames = []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code))
    try:
        call()
    finally:
        sys.setprofile(None)
    return frames.count(entrance.__code__)
