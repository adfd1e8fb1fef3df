"""Tell the user of a long wait."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def progress(doing: str) -> Iterator[None]:
    """Show what is being done and for how long, once the block has taken a second."""
    done = threading.Event()

    def show() -> None:
        if done.wait(1):
            return
        if not sys.stderr.isatty():  # a log gets one line
            return print(f"opreg: {doing}...", file=sys.stderr)
        from tqdm import tqdm

        with tqdm(desc=f"opreg: {doing}", bar_format="{desc} ({n} s)", initial=1) as bar:
            while not done.wait(1):
                bar.update()

    thread = threading.Thread(target=show, daemon=True)
    with suppress(RuntimeError):  # no thread starts while Python exits
        thread.start()
    try:
        yield
    finally:
        done.set()
        if thread.ident:
            thread.join()
