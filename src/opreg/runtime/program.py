"""What each process of a program under `opreg run` does, once it has imported torch."""

from __future__ import annotations

import os
import warnings
from pathlib import Path

from opreg.runtime import environment, scopes
from opreg.runtime.recorder import Recorder
from opreg.runtime.verify import tally

# What `opreg run` tells the program and its children.
RECORD, PROCESS = "OPREG_RUN_RECORD", "OPREG_RUN_PROCESS"


def start() -> None:
    if environment.is_off():
        return
    is_child = os.environ.get(PROCESS) != str(os.getpid())
    if is_child:
        with warnings.catch_warnings():  # the first process has said it all
            warnings.simplefilter("ignore")
            scopes.enable()
    else:
        scopes.enable()
    if path := os.environ.get(RECORD):
        Recorder(Path(path)).start()
    if environment.options().get("verify"):
        tally.is_wanted = True
        if not is_child:
            tally.print_at_exit()
