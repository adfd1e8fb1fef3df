"""Collect a plan's launches. The kernels share their parameters' names, so each is set once."""

from __future__ import annotations

from typing import Any

import torch

from opreg.core.geometry import VECTOR_BYTES, cdiv, is_aligned
from opreg.core.language import tl
from opreg.core.launching import launch
from opreg.core.op import Target
from opreg.core.plan import INT32_LIMIT, Config, Decline, Launch, TensorSpec
from opreg.operators.attention.extents import CHUNKS, FAR, SURVEY_PLANES, turns
from opreg.operators.attention.problem import MAX_HEAD_SIZE, Problem, laid_out, width_of
from opreg.operators.attention.survey import attention_survey_kernel
from opreg.operators.attention.tiles import DROPOUT_BITS, at, kernel, store_rows

VECTOR = 8  # elements
COPIED_ROWS = 16
SURVEYED = 4096  # entries of a mask at a time
SURVEYED_BYTES = 96  # of a core's buffer, for each
CACHE_BYTES = 2**24  # that a gang of heads may fill with what each of its programs reads


# fmt: off
@kernel("copy")
def attention_copy_kernel(
    source: tl.tensor, copy: tl.tensor, batch_stride: tl.tensor, head_stride: tl.tensor,
    token_stride: tl.tensor, stride: tl.tensor, tasks: tl.tensor, heads: tl.tensor,
    tokens: tl.tensor,
    ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, LOOPS: tl.constexpr,
) -> None:
    for turn in range(turns(tasks, LOOPS)):
        task, blocks = tl.program_id(0) + turn * tl.num_programs(0), tl.cdiv(tokens, ROWS)
        unit, token = task // blocks, task % blocks * ROWS + tl.arange(0, ROWS)
        rows = at(
            source, unit // heads, unit % heads, token, batch_stride, head_stride, token_stride, 1
        )
        column, is_real = tl.arange(0, WIDTH)[None, :], token < tokens
        pointers = rows[:, None] + column.to(tl.int64) * stride
        values = tl.load(pointers, is_real[:, None] & (column < SIZE), 0.0)
        store_rows(copy + (unit.to(tl.int64) * tokens + token) * SIZE, values, is_real, SIZE)
# fmt: on


class Draft:
    """It begins with the copies of any inputs that kernels cannot read as they are."""

    def __init__(self, target: Target, problem: Problem) -> None:
        self.limits, self.problem = target.device.limits, problem
        self.cores = self.limits.matrix_cores
        self.launches: list[Launch] = []
        self.scratch: list[TensorSpec] = []
        q, k, v = problem[:3]
        size, v_size = int(q.shape[3]), int(v.shape[3])
        self.vector = 1 if size % VECTOR or v_size % VECTOR else VECTOR
        scale = size**-0.5 if problem.scale is None else problem.scale
        reach = FAR if problem.window is None else min(problem.window - 1, FAR)
        dropout = float(problem.dropout)
        splits_fp32 = q.dtype == torch.float32 and target.device.runs_ptx
        self.values: dict[str, Any] = problem._asdict() | {
            **dict(zip(("batches", "heads", "queries", "keys"), problem.scores_shape)),
            **_named("mask", problem.mask_strides),
            "group": problem.group,
            "sequences": problem.sequences,
            "before": reach,
            "after": 0 if problem.causal else reach,
            "from_end": int(problem.from_end),
            "with_top": float(problem.with_top),
            "scale": scale,
            "cutoff": round(dropout * 2**DROPOUT_BITS),
            "boost": 1 / (1 - dropout),
            "SIZE": size,
            "WIDTH": width_of(q),
            "V_SIZE": v_size,
            "V_WIDTH": width_of(v),
            "VEC": self.vector,
            "DEFERS": problem.softcap is None and scale > 0,
            # Three TF32 products are as accurate as one in fp32, and run on tensor cores.
            "PRECISION": "tf32x3" if splits_fp32 else "ieee",
            "LOOPS": self.limits.has_few_cores,
        }
        self.read(q=q, k=k, v=v)

    def read(self, **tensors: TensorSpec) -> None:
        """Name inputs. One whose rows cannot be loaded as vectors is copied first."""
        for name, tensor in tensors.items():
            strides = [stride for size, stride in zip(*tensor[:2]) if size > 1]
            is_adjacent = tensor.shape[3] == 1 or tensor.strides[3] == 1
            is_near = tensor.shape[2] == 1 or tensor.strides[2] < INT32_LIMIT // MAX_HEAD_SIZE
            if not (is_adjacent and is_near and is_aligned(tensor, self.vector, *strides[:-1])):
                tensor = self._copy(tensor)
            self.name(name, tensor)

    def name(self, name: str, tensor: TensorSpec | None, vector: int | None = None) -> None:
        """Set the parameter, and its strides."""
        dims = zip(tensor.shape[:3], tensor.strides) if tensor else [(1, 0)] * 3
        strides = [stride // (vector or self.vector) if size > 1 else 0 for size, stride in dims]
        self.values |= {name: tensor, **_named(name, strides)}

    def allocate(self, words: int, dtype: torch.dtype) -> TensorSpec:
        if words >= INT32_LIMIT:
            raise Decline("there are too many queries")
        self.scratch.append(laid_out(self.problem.q, (words,), dtype=dtype))
        return self.scratch[-1]

    def blocks(self, rows: int, block: int) -> int:
        """Packed sequences each begin a block, as `segment_of` numbers them."""
        if self.problem.cu_queries is None:
            return cdiv(rows, block)
        return rows // block + self.problem.sequences + 2

    def sharers(self, config: Config, units: int) -> int:
        """How many programs should share the keys of each, to fill the chip. One too many
        would wait for room there, and double the time.
        """
        return config["TASKS_PER_CORE"] * self.cores // units

    def gang(self, heads: int, tokens: int, sharing: int) -> int:
        """Of `heads`, where `sharing` of them read the same `tokens` of two inputs."""
        fitting = CACHE_BYTES // (2 * self.problem.row_bytes) // tokens
        return min(heads, max(1, fitting) * sharing)

    def launch(self, kernel: Any, tasks: int, **own: Any) -> None:
        """`own` are arguments for this launch alone, and its options."""
        values = self.values | own | {"tasks": tasks}
        arguments = {name: values[name] for name in kernel.arg_names} | own
        if any(isinstance(each, int) and each >= INT32_LIMIT for each in arguments.values()):
            raise Decline("a stride or a count needs 64 bits")
        cores = self.cores if "PRECISION" in arguments else self.limits.cores  # if it has dots
        programs = min(tasks, cores) if self.limits.has_few_cores else tasks
        self.launches.append(launch(kernel, programs, **arguments, wide=False))

    def _copy(self, tensor: TensorSpec) -> TensorSpec:
        batches, heads, tokens, size = tensor.shape
        self.scratch.append(copy := laid_out(tensor, tensor.shape))
        names = ("batch_stride", "head_stride", "token_stride", "stride")
        self.launch(
            attention_copy_kernel,
            batches * heads * cdiv(tokens, COPIED_ROWS),
            **{n: stride if size > 1 else 0 for n, size, stride in zip(names, *tensor[:2])},
            source=tensor,
            copy=copy,
            heads=heads,
            tokens=tokens,
            ROWS=COPIED_ROWS,
            SIZE=int(size),
            WIDTH=width_of(tensor),
        )
        return copy

    def survey(self, tile_keys: int, skips: bool = True, aligns: bool = True) -> None:
        """Launch the survey of the mask, if any. `skips` and `aligns` say whether later launches
        may leave chunks out, and load the mask as vectors.
        """
        problem, mask, few_cores = self.problem, self.problem.mask, self.limits.has_few_cores
        self.values |= {"survey": None, "slab_batch": 0, "slab_head": 0, "chunk": 0}
        self.values |= {"GRAIN": 1, "KINDS": 1, "HOLES": False}
        if mask is None:
            return
        has_vectors = problem.mask_strides[3] == 1 and not (mask.misalignment or few_cores)
        grain = min(VECTOR, VECTOR_BYTES // mask.dtype.itemsize) if has_vectors else 1
        batches, heads, queries, keys = problem.scores_shape
        if keys * problem.mask_strides[3] >= INT32_LIMIT:
            raise Decline("the mask's rows are too far spread")
        by_batch = problem.mask_strides[0] != 0 or bool(problem.key_starts or problem.key_lengths)
        heads = heads if problem.is_biased else 1
        slabs = (batches if by_batch else 1) * heads
        self.values |= {
            "survey": self.allocate(slabs * SURVEY_PLANES.value * queries, torch.int32),
            "slab_batch": heads if by_batch else 0,
            "slab_head": int(problem.is_biased),
            "chunk": cdiv(keys, CHUNKS * tile_keys) * tile_keys,
            "GRAIN": grain if aligns else 1,
            "KINDS": 3 if aligns and has_vectors else 2,
            "HOLES": skips and not (problem.is_biased or few_cores),
        }
        rows, entries = 1 if queries == 1 else 8, self.limits.lanes_within(SURVEYED, SURVEYED_BYTES)
        lanes = min(entries, 32 * grain * 8) // rows  # eight warps take one vector to a lane
        self.launch(
            attention_survey_kernel,
            slabs * cdiv(queries, rows),
            heads=heads,
            ROWS=rows,
            LANES=lanes,
            DEPTH=entries // (rows * lanes),
            GRAIN=grain,
            num_warps=8,
            num_stages=1,
        )


def _named(tensor: str, strides: Any) -> dict[str, int]:
    return {f"{tensor}_{dim}": n for dim, n in zip(("batch", "head", "token", "key"), strides)}
