"""Compile again when a program that a vendor's Triton runs has crashed.

`triton-adapter-opt` of triton-ascend 3.2.0 reads a hash table's entry after the table has moved.
Any kernel can meet that, and the process's addresses decide whether it crashes.
"""

from __future__ import annotations

from collections.abc import Callable
from signal import SIGABRT, SIGSEGV
from subprocess import CalledProcessError
from typing import TypeVar

Result = TypeVar("Result")

ATTEMPTS = 5  # attention crashes it about once in 60 runs


def despite_crashes(build: Callable[[], Result]) -> Result:
    for _ in range(ATTEMPTS - 1):
        try:
            return build()
        except Exception as error:
            if not _is_crash(error):
                raise
    return build()


def _is_crash(error: BaseException | None) -> bool:
    """Triton raises an error of its own while it handles the program's."""
    if isinstance(error, CalledProcessError):
        # A kill is someone's wish or a lack of memory, which another attempt would only repeat.
        return -error.returncode in (SIGABRT, SIGSEGV)
    return error is not None and _is_crash(error.__context__)
