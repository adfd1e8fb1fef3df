# A workload, as `opreg run --record` saves it.
version: 1
backend: nvidia
device: NVIDIA H100 80GB HBM3 (simulated)
calls:
- op: index_select
  overload: index_select
  args:
  - {dtype: bfloat16, shape: [32000, 512]}
  - 0
  - {dtype: int64, shape: [1]}
  count: 1
  path: native
  reason: native is faster at this size (class take_rows)
- op: moe_decode
  args:
  - {dtype: bfloat16, shape: [1, 128]}
  - {dtype: int64, shape: [1, 8]}
  - {dtype: float32, shape: [1, 8]}
  - {dtype: bfloat16, shape: [128, 128, 128]}
  - {dtype: bfloat16, shape: [128, 128, 64]}
  - silu
  count: 1
  path: triton
  reason: supported
  shape_class: any
- op: log_softmax_backward
  overload: _log_softmax_backward_data
  args:
  - {dtype: float32, shape: [1, 100352]}
  - {dtype: float32, shape: [1, 100352]}
  - -1
  - {dtype: float32}
  count: 1
  path: native
  reason: native is faster at this size (class long)
- op: argmin
  overload: argmin
  args:
  - {dtype: float32, shape: [1, 300, 640]}
  - 1
  - false
  count: 1
  path: native
  reason: native is faster at this size (class outer)
- op: index_copy
  overload: index_copy_
  args:
  - {dtype: bfloat16, shape: [1, 8, 512, 64]}
  - 2
  - {dtype: int64, shape: [1]}
  - {dtype: bfloat16, shape: [1, 8, 1, 64]}
  count: 1
  path: native
  reason: native is faster at this size (class put_rows)
- op: take_rows
  args:
  - {dtype: bfloat16, shape: [1000, 128]}
  - {dtype: int32, shape: [24]}
  count: 1
  path: triton
  reason: supported
  shape_class: short_rows
- op: argmax
  overload: argmax
  args:
  - {dtype: bfloat16, shape: [1, 100352]}
  - -1
  - false
  count: 1
  path: native
  reason: native is faster at this size (class long)
- op: scatter_add
  overload: scatter_add_
  args:
  - {dtype: float32, shape: [6144, 2]}
  - 0
  - {dtype: int64, shape: [6144, 2]}
  - {dtype: float32, shape: [6144, 2]}
  count: 1
  path: native
  reason: native is faster at this size (class atomic_elements)
- op: swiglu
  args:
  - {dtype: bfloat16, shape: [4, 8192]}
  - {dtype: bfloat16, shape: [4, 8192]}
  count: 1
  path: triton
  reason: supported
  shape_class: any
- op: moe_glu_backward
  args:
  - {dtype: bfloat16, shape: [32, 512]}
  - {dtype: bfloat16, shape: [32, 1024]}
  - {dtype: int32, shape: [4, 8]}
  - {dtype: int32, shape: [32]}
  - {dtype: float32, shape: [4, 8]}
  - silu
  count: 1
  path: triton
  reason: supported
  shape_class: short_rows
- op: rotary_backward
  args:
  - {dtype: bfloat16, shape: [2, 24, 2, 128], strides: [6144, 128, 3072, 1]}
  - {dtype: bfloat16, shape: [2, 8, 2, 128], strides: [2048, 128, 1024, 1]}
  - {dtype: bfloat16, shape: [1, 2, 128]}
  - {dtype: bfloat16, shape: [1, 2, 128]}
  - {dtype: bfloat16, shape: [128]}
  - {dtype: bfloat16, shape: [128]}
  - {dtype: bfloat16, shape: [2, 24, 2, 128], strides: [6144, 128, 3072, 1]}
  - {dtype: bfloat16, shape: [2, 8, 2, 128], strides: [2048, 128, 1024, 1]}
  - 1.0e-06
  - false
  - true
  count: 1
  path: triton
  reason: supported
  shape_class: summing
- op: fused_rms_norm_backward
  args:
  - {dtype: bfloat16, shape: [4, 2048]}
  - {dtype: bfloat16, shape: [4, 2048]}
  - {dtype: bfloat16, shape: [2048]}
  - {dtype: bfloat16, shape: [4, 2048]}
  - 1.0e-06
  - 0.0
  - true
  - null
  count: 1
  path: triton
  reason: supported
  shape_class: long
- op: masked_fill
  overload: masked_fill_.Scalar
  args:
  - {dtype: bfloat16, shape: [16, 1536]}
  - {dtype: bool, shape: [16, 1]}
  - 0.0
  count: 1
  path: native
  reason: native is faster at this size (class masked)
- op: sigmoid
  overload: sigmoid
  args:
  - {dtype: bfloat16, shape: [16, 1536], strides: [3072, 2]}
  count: 1
  path: native
  reason: native is faster at this size (class unaligned)
- op: scatter_add
  overload: scatter_add_
  args:
  - {dtype: bfloat16, shape: [4, 512]}
  - 0
  - {dtype: int64, shape: [8, 512], strides: [1, 0]}
  - {dtype: bfloat16, shape: [8, 512]}
  count: 1
  path: native
  reason: native is faster at this size (class sum_table)
- op: rotary
  args:
  - {dtype: bfloat16, shape: [4, 32, 1, 128], strides: [4096, 128, 4096, 1]}
  - {dtype: bfloat16, shape: [4, 8, 1, 128], strides: [1024, 128, 1024, 1]}
  - {dtype: bfloat16, shape: [1, 1, 128]}
  - {dtype: bfloat16, shape: [1, 1, 128]}
  - null
  - null
  - 1.0e-06
  - false
  count: 1
  path: triton
  reason: supported
  shape_class: plain
- op: moe_unpermute_backward
  args:
  - {dtype: bfloat16, shape: [4, 512]}
  - {dtype: bfloat16, shape: [32, 512]}
  - {dtype: int32, shape: [4, 8]}
  - {dtype: int32, shape: [32]}
  - {dtype: float32, shape: [4, 8]}
  count: 1
  path: triton
  reason: supported
  shape_class: short_rows
- op: add_rms_norm
  args:
  - {dtype: bfloat16, shape: [4, 2048]}
  - {dtype: bfloat16, shape: [4, 2048]}
  - {dtype: bfloat16, shape: [2048]}
  - 1.0e-06
  - 0.0
  - null
  count: 1
  path: triton
  reason: supported
  shape_class: long
- op: moe_unpermute
  args:
  - {dtype: bfloat16, shape: [32, 512]}
  - {dtype: int32, shape: [4, 8]}
  - {dtype: int32, shape: [32]}
  - {dtype: float32, shape: [4, 8]}
  count: 1
  path: triton
  reason: supported
  shape_class: short_rows
- op: sum
  overload: sum.dim_IntList
  args:
  - {dtype: bfloat16, shape: [1, 8, 2048]}
  - [1]
  - false
  kwargs: {dtype: null}
  count: 1
  path: native
  reason: native is faster at this size (class outer_short)
- op: amin
  overload: amin
  args:
  - {dtype: bfloat16, shape: [1, 10, 1536]}
  - [1]
  - false
  count: 1
  path: native
  reason: native is faster at this size (class outer_short)
- op: log_softmax
  overload: _log_softmax
  args:
  - {dtype: float32, shape: [1, 6144]}
  - -1
  - false
  count: 1
  path: native
  reason: native is faster at this size (class medium)
- op: fused_rms_norm
  args:
  - {dtype: bfloat16, shape: [4, 2048]}
  - {dtype: bfloat16, shape: [2048]}
  - 1.0e-06
  - 0.0
  - null
  count: 1
  path: triton
  reason: supported
  shape_class: long
- op: index_put
  overload: _index_put_impl_
  args:
  - {dtype: bfloat16, shape: [4, 1536]}
  - - {dtype: int64, shape: [2]}
  - {dtype: bfloat16, shape: [2, 1536]}
  - true
  - false
  count: 1
  path: native
  reason: native is faster at this size (class sum_rows)
- op: swiglu_backward
  args:
  - {dtype: bfloat16, shape: [2, 1408]}
  - {dtype: bfloat16, shape: [2, 2816]}
  - null
  - false
  count: 1
  path: triton
  reason: supported
  shape_class: any
- op: cat
  overload: cat
  args:
  - - {dtype: bfloat16, shape: [8, 512]}
    - {dtype: bfloat16, shape: [8, 512]}
  - 0
  count: 1
  path: native
  reason: native is faster at this size (class aligned)
- op: layer_norm_backward
  overload: native_layer_norm_backward
  args:
  - {dtype: bfloat16, shape: [4, 768]}
  - {dtype: bfloat16, shape: [4, 768]}
  - [768]
  - {dtype: bfloat16, shape: [4, 1]}
  - {dtype: bfloat16, shape: [4, 1]}
  - {dtype: bfloat16, shape: [768]}
  - {dtype: bfloat16, shape: [768]}
  - [true, true, true]
  count: 1
  path: native
  reason: native is faster at this size (class short)
- op: scatter
  overload: scatter_.src
  args:
  - {dtype: bfloat16, shape: [20, 96]}
  - 0
  - {dtype: int64, shape: [10, 96], strides: [1, 0]}
  - {dtype: bfloat16, shape: [10, 96]}
  count: 1
  path: native
  reason: native is faster at this size (class put_rows)
- op: index_add
  overload: index_add_
  args:
  - {dtype: bfloat16, shape: [4, 512]}
  - 0
  - {dtype: int64, shape: [8]}
  - {dtype: bfloat16, shape: [8, 512]}
  kwargs: {alpha: 1}
  count: 1
  path: native
  reason: native is faster at this size (class sum_table)
- op: embedding_dense_backward
  overload: embedding_dense_backward
  args:
  - {dtype: bfloat16, shape: [2, 3072]}
  - {dtype: int64, shape: [2]}
  - 8
  - -1
  - false
  count: 1
  path: native
  reason: native is faster at this size (class sum_table)
- op: copy_
  overload: copy_
  args:
  - {dtype: float32, shape: [1, 1, 2048]}
  - {dtype: bfloat16, shape: [1, 1, 2048]}
  - false
  count: 1
  path: native
  reason: native is expected to be faster at this size
- op: mul
  overload: mul.Tensor
  args:
  - {dtype: float32, shape: [1, 1, 2048]}
  - {dtype: bfloat16, shape: [2048]}
  count: 1
  path: native
  reason: native is expected to be faster at this size
- op: copy_
  overload: copy_
  args:
  - {dtype: float32, shape: [2048]}
  - {dtype: bfloat16, shape: [2048]}
  - false
  count: 1
  path: native
  reason: native is expected to be faster at this size
- op: copy_
  overload: copy_
  args:
  - {dtype: bfloat16, shape: [1, 1, 2048]}
  - {dtype: float32, shape: [1, 1, 2048]}
  - false
  count: 1
  path: native
  reason: native is expected to be faster at this size
- op: copy_
  overload: copy_
  args:
  - {dtype: float32, shape: [1, 2048]}
  - {dtype: bfloat16, shape: [1, 2048]}
  - false
  count: 1
  path: native
  reason: native is expected to be faster at this size
- op: amax
  overload: amax
  args:
  - {dtype: bfloat16, shape: [1, 6144]}
  - [-1]
  - false
  count: 1
  path: native
  reason: native is faster at this size (class medium)
- op: copy_
  overload: copy_
  args:
  - {dtype: float32, shape: [20, 96]}
  - {dtype: bfloat16, shape: [20, 96]}
  - false
  count: 1
  path: native
  reason: native is expected to be faster at this size
- op: copy_
  overload: copy_
  args:
  - {dtype: bfloat16, shape: [20, 96]}
  - {dtype: float32, shape: [20, 96]}
  - false
  count: 1
  path: native
  reason: native is expected to be faster at this size
- op: layer_norm
  overload: native_layer_norm
  args:
  - {dtype: bfloat16, shape: [1, 4, 768]}
  - [768]
  - {dtype: bfloat16, shape: [768]}
  - {dtype: bfloat16, shape: [768]}
  - 1.0e-05
  count: 1
  path: native
  reason: native is faster at this size (class medium)
- op: gather
  overload: gather
  args:
  - {dtype: bfloat16, shape: [8, 512]}
  - 1
  - {dtype: int64, shape: [8, 4]}
  kwargs: {sparse_grad: false}
  count: 1
  path: native
  reason: native is faster at this size (class sparse)
- op: sum
  overload: sum.IntList_out
  args:
  - {dtype: float32, shape: [1, 1, 2048]}
  - [2]
  - true
  kwargs:
    dtype: {dtype: float32}
    out: {dtype: float32, shape: [1, 1, 1]}
  count: 1
  path: native
  reason: native is faster at this size (class medium)
- op: mul
  overload: mul.Tensor
  args:
  - {dtype: float32, shape: [1, 1, 2048]}
  - {dtype: float32, shape: [1, 1, 1]}
  count: 1
  path: native
  reason: native is faster at this size (class strided)
- op: mul
  overload: mul.Tensor
  args:
  - {dtype: float32, shape: [1, 2048]}
  - {dtype: float32, shape: [1, 1]}
  count: 1
  path: native
  reason: native is expected to be faster at this size
- op: sum
  overload: sum.IntList_out
  args:
  - {dtype: float32, shape: [1, 2048]}
  - [-1]
  - false
  kwargs:
    dtype: {dtype: float32}
    out: {dtype: float32, shape: [1]}
  count: 1
  path: native
  reason: native is expected to be faster at this size
- op: moe_sum
  args:
  - {dtype: bfloat16, shape: [4, 2, 512]}
  count: 1
  path: triton
  reason: supported
  shape_class: top2
- op: pow
  overload: pow.Tensor_Scalar
  args:
  - {dtype: float32, shape: [1, 1, 2048]}
  - 2
  count: 1
  path: native
  reason: native is faster at this size (class dense)
- op: mean
  overload: mean.dim
  args:
  - {dtype: float32, shape: [1, 1, 2048]}
  - [2]
  - true
  kwargs: {dtype: null}
  count: 1
  path: native
  reason: native is faster at this size (class medium)
- op: add
  overload: add.Tensor
  args:
  - {dtype: bfloat16, shape: [1, 2048]}
  - {dtype: bfloat16, shape: [1, 2048]}
  kwargs: {alpha: 1}
  count: 1
  path: native
  reason: native is faster at this size (class dense)
- op: silu
  overload: silu
  args:
  - {dtype: bfloat16, shape: [16, 256]}
  count: 1
  path: native
  reason: native is faster at this size (class dense)
- op: mean
  overload: mean.dim
  args:
  - {dtype: float32, shape: [1, 2048]}
  - [-1]
  - false
  kwargs: {dtype: null}
  count: 1
  path: native
  reason: native is expected to be faster at this size
- op: cross_entropy_backward
  args:
  - {dtype: bfloat16, shape: [4, 1000]}
  - {dtype: int64, shape: [4]}
  - {dtype: float32, shape: [2, 4]}
  - {dtype: float32, shape: []}
  - -100
  - null
  count: 1
  path: triton
  reason: supported
  shape_class: short
- op: cross_entropy
  args:
  - {dtype: bfloat16, shape: [4, 1000]}
  - {dtype: int64, shape: [4]}
  - -100
  - mean
  - null
  count: 1
  path: triton
  reason: supported
  shape_class: short
- op: merge_rows
  args:
  - {dtype: bfloat16, shape: [24, 128]}
  - {dtype: int32, shape: [24]}
  - 1000
  - 24
  count: 1
  path: triton
  reason: supported
  shape_class: short_rows
- op: rescale
  args:
  - {dtype: bfloat16, shape: [4, 768]}
  - {dtype: float32, shape: []}
  - {dtype: bfloat16}
  count: 1
  path: triton
  reason: supported
  shape_class: any
- op: index
  overload: index.Tensor
  args:
  - {dtype: bfloat16, shape: [4, 512]}
  - - {dtype: int64, shape: [32]}
  count: 1
  path: native
  reason: native is faster at this size (class take_rows)
- op: moe_permute
  args:
  - {dtype: bfloat16, shape: [4, 512]}
  - {dtype: int32, shape: [4, 8]}
  - {dtype: int32, shape: [32]}
  count: 1
  path: triton
  reason: supported
  shape_class: short_rows
- op: fill_
  overload: fill_.Scalar
  args:
  - {dtype: bfloat16, shape: [1, 1, 2048], strides: [2048, 0, 1]}
  - 0.0
  count: 1
  path: native
  reason: native is expected to be faster at this size
- op: fill_
  overload: fill_.Scalar
  args:
  - {dtype: bfloat16, shape: [1, 1, 1536], strides: [1536, 0, 1]}
  - .inf
  count: 1
  path: native
  reason: native is expected to be faster at this size
- op: softmax_backward
  overload: _softmax_backward_data
  args:
  - {dtype: float32, shape: [1, 384]}
  - {dtype: float32, shape: [1, 384]}
  - -1
  - {dtype: float32}
  count: 1
  path: native
  reason: native is faster at this size (class short)
- op: moe_route_backward
  args:
  - {dtype: bfloat16, shape: [4, 8]}
  - {dtype: bfloat16, shape: [4, 128]}
  - {dtype: int64, shape: [4, 8]}
  - true
  count: 1
  path: triton
  reason: supported
  shape_class: any
- op: cumsum
  overload: cumsum
  args:
  - {dtype: float32, shape: [1, 300]}
  - -1
  kwargs: {dtype: null}
  count: 1
  path: native
  reason: native is faster at this size (class single)
- op: moe_route
  args:
  - {dtype: bfloat16, shape: [4, 128]}
  - 8
  - true
  - null
  count: 1
  path: triton
  reason: supported
  shape_class: any
- op: softmax
  overload: _softmax
  args:
  - {dtype: float32, shape: [1, 128]}
  - -1
  - false
  count: 1
  path: native
  reason: native is faster at this size (class short)
- op: topk
  overload: topk
  args:
  - {dtype: float32, shape: [1, 128]}
  - 8
  - -1
  - true
  - true
  count: 1
  path: native
  reason: native is faster at this size (class router)
- op: moe_sort
  args:
  - {dtype: int64, shape: [4, 8]}
  - 128
  - 1
  - false
  count: 1
  path: triton
  reason: supported
  shape_class: few_experts
- op: copy_
  overload: copy_
  args:
  - {dtype: float32, shape: [8, 4]}
  - {dtype: bfloat16, shape: [8, 4]}
  - false
  count: 1
  path: native
  reason: native is faster at this size (class converted)
- op: copy_
  overload: copy_
  args:
  - {dtype: bfloat16, shape: [8, 4]}
  - {dtype: float32, shape: [8, 4]}
  - false
  count: 1
  path: native
  reason: native is expected to be faster at this size
- op: copy_
  overload: copy_
  args:
  - {dtype: float32, shape: []}
  - 2048
  - false
  count: 2
  path: native
  reason: a Python number stands for a tensor
- op: fill_
  overload: fill_.Scalar
  args:
  - {dtype: float32, shape: [1, 1, 1]}
  - 0.0
  count: 1
  path: native
  reason: native is faster at this size (class dense)
- op: div
  overload: div_.Tensor
  args:
  - {dtype: float32, shape: [1, 1, 1]}
  - 2048
  count: 1
  path: native
  reason: native is faster at this size (class dense)
- op: add
  overload: add_.Tensor
  args:
  - {dtype: float32, shape: [1, 1, 1]}
  - 9.999999747378752e-06
  kwargs: {alpha: 1}
  count: 1
  path: native
  reason: native is faster at this size (class dense)
- op: copy_
  overload: copy_
  args:
  - {dtype: float32, shape: []}
  - 9.999999747378752e-06
  - false
  count: 1
  path: native
  reason: a Python number stands for a tensor
- op: rsqrt
  overload: rsqrt
  args:
  - {dtype: float32, shape: [1, 1, 1]}
  count: 1
  path: native
  reason: native is faster at this size (class dense)
- op: fill_
  overload: fill_.Scalar
  args:
  - {dtype: float32, shape: [1, 1], strides: [1, 0]}
  - 0.0
  count: 1
  path: native
  reason: native is expected to be faster at this size
- op: div
  overload: div_.Tensor
  args:
  - {dtype: float32, shape: [1]}
  - 2048
  count: 1
  path: native
  reason: native is expected to be faster at this size
- op: fill_
  overload: fill_.Scalar
  args:
  - {dtype: bfloat16, shape: [1, 1], strides: [1, 0]}
  - -.inf
  count: 1
  path: native
  reason: native is expected to be faster at this size
