"""Choose a product's tiles so that few cores stand idle in its last *wave*, of one tile a core."""

from __future__ import annotations

from opreg.core.geometry import cdiv
from opreg.core.op import Target
from opreg.operators.matmul.tiled import Product

# Each class's tile as Hopper has it, and the time of a wave for each unit of depth. The choice
# rests on these and not on the configs, so that a class holds the same calls while it is tuned.
TILES = {
    "large": (128, 256, 100),
    "medium": (64, 256, 56),
    "small": (64, 128, 37),
    "tiny": (64, 64, 29),
    "least": (64, 32, 23),
}
LAUNCH_TIME = 40_000


def _quickest(product: Product, cores: int) -> tuple[str, int]:
    def time(shape_class: str) -> int:
        rows, columns, each = TILES[shape_class]
        tiles = cdiv(product.height - product.top, rows) * cdiv(product.width, columns)
        return cdiv(product.batches * tiles, cores) * each * product.depth

    best = min(TILES, key=time)
    return best, time(best)


def pieces(target: Target, product: Product) -> list[tuple[str, Product]]:
    """The product with its class, or whole waves of large tiles and then the remaining rows."""
    cores = target.device.limits.matrix_cores
    best, time = _quickest(product, cores)
    if product.batches == 1 and target.config("large")["per_core"] == 1:
        rows, columns, each = TILES["large"]
        across = cdiv(product.width, columns)
        waves = product.height // rows * across // cores
        top = waves * cores // across * rows
        if 0 < top < product.height:
            rest = product._replace(top=top)
            smaller, rest_time = _quickest(rest, cores)
            if 20 * (waves * each * product.depth + LAUNCH_TIME + rest_time) < 19 * time:
                return [("large", product._replace(height=top)), (smaller, rest)]
    return [(best, product)]
