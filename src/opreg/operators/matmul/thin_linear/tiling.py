"""Which tiles a product takes, by its rows and by how many programs its width gives the cores."""

from __future__ import annotations

from opreg.blocks.thin import LEAST_DEPTH
from opreg.core.op import Target
from opreg.core.plan import Config

# The most rows of each class.
CLASSES = {
    **dict.fromkeys(("one", "one_short", "one_narrow", "one_tiny", "one_unsplit"), 1),
    "few": 8,
    **dict.fromkeys(("some", "some_narrow", "some_deep"), 16),
    **dict.fromkeys(("many", "many_deep"), 64),
}
MOST_ROWS = max(CLASSES.values())
# Outputs for each core: up to which a product is tiny or narrow, and from which it is wide.
TINY, NARROW, WIDE = 4, 32, 60
SHORT = 2048  # inputs, up to which programs end so soon that more must run at once
DEEP = 3  # inputs for each output, from which few programs each have long rows to read


def tiling(
    target: Target, height: int, width: int, depth: int, itemsize: int
) -> tuple[str, Config]:
    """The class, and its config for weights of so many bytes."""
    name = _class_of(target, height, width, depth)
    config = target.config(name)
    step = max(LEAST_DEPTH, config["DEPTH"] * 2 // itemsize)
    return name, {**config, "DEPTH": step}


def _class_of(target: Target, height: int, width: int, depth: int) -> str:
    cores = target.device.limits.cores
    is_narrow = width <= NARROW * cores
    is_deep = is_narrow and depth >= DEEP * width
    if height > CLASSES["some"]:
        return "many_deep" if is_deep else "many"
    is_tiny = width <= TINY * cores
    if target.invariant and height == 1 and is_tiny:
        return "one_unsplit"
    # Only these tiles keep up with no sum split, so they then take fewer rows too.
    if height > CLASSES["few"] or target.invariant:
        if is_deep and 2 * width <= NARROW * cores and not target.invariant:
            return "some_deep"
        return "some_narrow" if is_narrow else "some"
    if height > 1:
        return "few"
    if is_narrow:
        return "one_tiny" if is_tiny else "one_narrow"
    return "one_short" if width >= WIDE * cores and depth <= SHORT else "one"
