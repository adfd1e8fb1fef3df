# What the docs of opreg 0.1.0 show, as that release had it. Each name has its parameters.
names:
  opreg:ConfigError: ''
  opreg:MismatchWarning: message, op='', script=''
  opreg:accelerate: model, fused_loss=True
  opreg:cat: tensors, dim=0, *, out=None
  opreg:disable: ''
  opreg:enable: ''
  opreg:gather: input, dim, index, *, out=None, negative_indices=False
  opreg:moe_sum: input, output=None, topk_ids=None, expert_map=None
  opreg:ops: ''
  opreg:record: ''
  opreg:restore: model
  opreg:use: ''
  opreg:vstack: tensors, *, out=None
  opreg.fused:add_rms_norm: x, residual, weight, eps=1e-06, *, offset=0.0, dtype=None
  opreg.fused:cross_entropy: logits, target, *, ignore_index=-100, reduction='mean', softcap=None
  opreg.fused:geglu: gate, up=None, *, approximate='tanh'
  opreg.fused:linear_cross_entropy: hidden, weight, target, bias=None, *, ignore_index=-100, reduction='mean',
    softcap=None
  opreg.fused:moe_experts: x, topk_ids, topk_weights, gate_up, down, *, activation='silu'
  opreg.fused:moe_route: logits, top_k, *, normalize=True, dtype=None
  opreg.fused:rms_norm: x, weight, eps=1e-06, *, offset=0.0, dtype=None
  opreg.fused:rotary: q, k, cos, sin, *, interleaved=False, q_weight=None, k_weight=None, eps=1e-06
  opreg.fused:swiglu: gate, up=None
  opreg.distributed:EngramBuffer: group=None, max_tokens=None, storage='device', *, strict=False,
    static=False
  opreg.distributed:EngramBuffer.shard: ''
  opreg.distributed:EngramBuffer.write: shard
  opreg.distributed:EngramBuffer.fetch: indices, *, check=True
  opreg.distributed:EngramBuffer.fetch_async: indices, *, check=True
  opreg.distributed:EngramBuffer.fetch_train: indices, *, check=True
  opreg.distributed:EngramBuffer.fetch_grad: grad, ctx, narrow=False, *, check=True
  opreg.distributed:EngramBuffer.barrier: sync_device=False
  opreg.distributed:EngramBuffer.check: ''
  opreg.distributed:EngramBuffer.destroy: ''
  # Its `strict` was false, which hid bad indices behind rows of zeros.
  opreg.distributed:EngramEmbedding: num_embeddings, embedding_dim, group=None, *, max_tokens, storage='device',
    strict=..., static=False, device=None, dtype=None
  opreg.distributed:EngramEmbedding.forward: indices, *, check=True
  opreg.distributed:EngramEmbedding.check: ''
  opreg.distributed:EngramEmbedding.sharded: local
  opreg.distributed:ExpertParallel: num_experts, group=None, max_tokens=None
  opreg.distributed:ExpertParallel.dispatch: x, topk_ids, *, check=True
  opreg.distributed:ExpertParallel.combine: y, handle, topk_weights, *, transport='collective', check=True
  opreg.distributed:ExpertParallel.check: ''
  opreg.distributed:Routing: order, slots, tokens_per_expert
  opreg.distributed:engram_fetch_grad: grad, ctx, group=None, *, check=True
  opreg.distributed:moe_combine: expand_x, assist_info, recv_counts, expert_scales, group=None, *,
    transport='collective'
  opreg.distributed:moe_permute: x, routing
  opreg.distributed:moe_sort: topk_ids, num_experts
  opreg.distributed:moe_unpermute: rows, routing, weights=None
  opreg.plugin:INT32_LIMIT: ''
  opreg.plugin:OUT: ''
  opreg.plugin:Backend: name, package, device_type, dispatch_key, probe, open, simulate, proven=False,
    refuse=None, configs=None
  opreg.plugin:Decline: ''
  opreg.plugin:Device: device, name, limits
  opreg.plugin:Device.load: launch
  opreg.plugin:Device.empty: shape, strides, dtype
  opreg.plugin:Evidence: available, detail
  opreg.plugin:Limits: cores, buffer_bytes=4611686018427387904, max_programs=2147483647, lacks=...,
    launch_options=...
  opreg.plugin:Plan: result, launches=..., shape_class='', size=0, table=None, extras=..., returned=0,
    elementwise=False
  opreg.plugin:Target: device, entries
  opreg.plugin:Target.config: shape_class
  opreg.plugin:TensorSpec: shape, strides, dtype, device, misalignment=0, contiguous=False
  opreg.plugin:TensorSpec.numel: ''
  opreg.plugin:as_float: ''
  opreg.plugin:dense_like: tensor, shape
  opreg.plugin:destination: result, out
  opreg.plugin:extra: number
  opreg.plugin:float_bits: value
  opreg.plugin:op: name, *, backend=None, native_below=0
  opreg.plugin:override: shared
  opreg.plugin:portable_op: name
  opreg.plugin:probe_extension: package, device_type
  opreg.plugin:simulated_device: name, limits
  opreg.plugin:task_launch: target, kernel, tasks, pointers, dtypes, scalars, constants, wide, buffer_bytes=0
  opreg.plugin:triton_device: device, name, limits
  opreg.compat.flag_gems:all_registered_keys: ''
  opreg.compat.flag_gems:all_registered_ops: ''
  opreg.compat.flag_gems:enable: lib=None, unused=None, registrar=None, record=False, once=False,
    path=None
  opreg.compat.flag_gems:moe_sum: input, output=None, topk_ids=None, expert_map=None
  opreg.compat.flag_gems:only_enable: lib=None, include=None, registrar=None, record=False, once=False,
    path=None
  opreg.compat.flag_gems:use_gems: exclude=None, include=None, record=False, once=False, path=None
commands:
  demo: --backend --configs
  info: --backend --configs
  ops: ''
  check: --backend --configs --match --output -o
  run: --autotune --backend --configs --exclude --force --include --record --simulate --strict --verify
    -m
  merge: --output -o
  tune: --backend --budget --configs --ops --output --simulate --workload -o
  warmup: --backend --configs --force
  report: --backend --budget --configs --output -o
  bench: --budget --draw --match --models --ops --output --patience --peers --processes --resume -o
options: backend include exclude force simulate autotune verify configs
variables:
- OPREG_AUTOTUNE
- OPREG_BACKEND
- OPREG_CONFIGS
- OPREG_DISABLE
- OPREG_EXCLUDE
- OPREG_FORCE
- OPREG_INCLUDE
- OPREG_SIMULATE
- OPREG_VERIFY
row: op backend shapes dtypes path reason shape_class config count
op: name backend overloads aliases patched needs_gate
ops: abs add add_rms_norm addcdiv addcmul amax amin argmax argmin bitwise_and bitwise_not bitwise_or
  bitwise_xor cat ceil clamp clamp_max clamp_min copy_ cos cross_entropy cross_entropy_backward cumsum
  div elu elu_backward embedding_dense_backward eq erf exp exp2 expm1 fill_ floor floor_divide fmod
  fused_rms_norm fused_rms_norm_backward gather ge geglu geglu_backward gelu gelu_backward gt hardsigmoid
  hardsigmoid_backward hardswish hardswish_backward hardtanh_backward index index_add index_copy index_put
  index_select layer_norm layer_norm_backward le leaky_relu leaky_relu_backward lerp log log10 log1p
  log2 log_softmax log_softmax_backward logical_and logical_not logical_or logical_xor lt masked_fill
  maximum mean merge_rows minimum mish mish_backward moe_decode moe_glu_backward moe_permute moe_route
  moe_route_backward moe_sort moe_sum moe_unpermute moe_unpermute_backward mul ne neg pow reciprocal
  relu remainder rescale rms_norm rms_norm_backward rotary rotary_backward round rsqrt scatter scatter_add
  sigmoid sigmoid_backward sign silu silu_backward sin softmax softmax_backward softplus softplus_backward
  sqrt sub sum swiglu swiglu_backward take_rows tanh tanh_backward threshold_backward topk trunc where
schemas:
- opreg::merge_rows(Tensor rows, Tensor ids, SymInt bound, SymInt size) -> (Tensor, Tensor, Tensor)
- opreg::moe_permute(Tensor x, Tensor slots, Tensor sources) -> Tensor
- opreg::moe_sort(Tensor ids, SymInt buckets, SymInt width, bool checked) -> (Tensor, Tensor, Tensor)
- opreg::moe_sum(Tensor input, Tensor? topk_ids=None, Tensor? expert_map=None) -> Tensor
- opreg::moe_sum_into(Tensor input, Tensor(a!) output, Tensor? topk_ids=None, Tensor? expert_map=None)
  -> ()
- opreg::moe_unpermute(Tensor rows, Tensor slots, Tensor sources, Tensor? weights) -> Tensor
- opreg::moe_unpermute_backward(Tensor grad, Tensor rows, Tensor slots, Tensor sources, Tensor weights)
  -> (Tensor, Tensor)
- opreg::take_rows(Tensor table, Tensor index) -> Tensor
