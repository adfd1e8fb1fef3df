"""What each process of a program under `opreg run` does, once it has imported torch."""

from __future__ import annotations

import json
import os
import sys
import warnings
from pathlib import Path

from opreg.runtime import environment, scopes
from opreg.runtime.checks.findings import tally
from opreg.runtime.ending import catch_termination
from opreg.runtime.recorder import Recorder

# What `opreg run` tells the program and its children.
RECORD, EARLIER, PROCESS = "OPREG_RUN_RECORD", "OPREG_RUN_EARLIER", "OPREG_RUN_PROCESS"


def start() -> None:
    if environment.is_off():
        return
    is_child = os.environ.get(PROCESS) != str(os.getpid())
    if is_child:
        _enable_in_child()
    else:
        scopes.enable()
    if path := os.environ.get(RECORD):
        Recorder(Path(path), earlier=json.loads(os.environ.get(EARLIER, "{}"))).start()
        catch_termination()
    if environment.options().get("verify"):
        tally.is_wanted = True
        catch_termination()
        if not is_child:
            tally.print_at_exit()


def _enable_in_child() -> None:
    """The first process has given the warnings. A child may be denied the device, and go on."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            scopes.enable()
    except (RuntimeError, ValueError, ImportError) as error:
        print(f"opreg: process {os.getpid()} runs unpatched: {error}", file=sys.stderr)
