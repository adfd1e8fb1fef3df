"""MoE layers and Engram tables whose experts and rows are spread over the ranks of a group."""

from opreg.distributed.combine import moe_combine
from opreg.distributed.embedding import EngramEmbedding
from opreg.distributed.engram import EngramBuffer
from opreg.distributed.experts import DispatchHandle, ExpertParallel
from opreg.distributed.fetch import PendingFetch
from opreg.distributed.fetch_grad import FetchContext, engram_fetch_grad
from opreg.distributed.steps import Routing, moe_permute, moe_sort, moe_unpermute

__all__ = [
    "DispatchHandle",
    "EngramBuffer",
    "EngramEmbedding",
    "ExpertParallel",
    "FetchContext",
    "PendingFetch",
    "Routing",
    "engram_fetch_grad",
    "moe_combine",
    "moe_permute",
    "moe_sort",
    "moe_unpermute",
]
