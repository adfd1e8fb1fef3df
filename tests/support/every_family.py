"""Build any family of transformers tiny, and compare it with its accelerated copy."""

import copy
import inspect
import re
import time
from typing import NamedTuple

import images
import torch
import transformers
from tiny_models import is_unread
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto

import opreg
from opreg.models.padding.padded import is_packed

CAUSAL = dict(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
WITH_IMAGES = {
    family: name
    for family, name in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items()
    if name not in CAUSAL.values()
}
# What can be fused, and a pattern for the op that shows that it was.
COLUMNS = {
    "norms": "rms_norm",
    "rotary": "rotary",
    "MLP": "(swi|ge)glu_backward",
    "residuals": "add_rms_norm",
    "router": "moe_route",
    "experts": "permute",
    "sinks": "attention",
    "loss": "cross_entropy",
}
VOCABULARY, MOST_PARAMETERS = 128, 30_000_000
# The names that configs have for each size.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab",
    64: """hidden_size d_model n_embd embed_dim emb_dim dim embedding_size word_embed_proj_dim
        lru_width out_hidden_size input_embedding_size output_embedding_size embedding_dim
        attention_hidden_size output_dim projection_dim text_hidden_size""",
    32: """intermediate_size ffn_dim n_inner d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim dim_ff
        ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size q_lora_rank
        shared_intermediate_size intermediate_size_mlp kv_lora_rank expert_ffn_hidden_size
        moe_shared_expert_intermediate_size dense_intermediate_size o_lora_rank
        prefix_dense_intermediate_size""",
    16: """head_dim global_head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim d_kv d_head
        linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input
        mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size swa_head_dim""",
    8: """num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim
        zero_expert_num""",
    4: """num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads
        decoder_attention_heads encoder_attention_heads num_decoder_attention_heads
        num_encoder_attention_heads linear_num_key_heads linear_num_value_heads linear_num_heads
        num_hidden_layers n_layer n_layers num_layers decoder_layers index_n_heads
        swa_num_attention_heads swa_num_key_value_heads""",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts encoder_layers depth",
    1: "n_group topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_UNSET = {name for name, size in SIZES.items() if size in (2, 4, 8)} | {"head_dim"}


def _sections(*sections, **others):
    """For a rotary embedding with three axes."""
    plain = {"rope_type": "default", "rope_theta": 1e4}
    return {"rope_parameters": plain | {"mrope_section": list(sections)} | others}


# What a family needs besides, in each of its configs that has such a setting.
NEEDS = {
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 16},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 48},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 8, "attn_layer_period": 2, "attn_layer_offset": 1}
    | {"attention_hidden_size": 128},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
    "glm4v_moe": _sections(2, 1, 1, partial_rotary_factor=0.5),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "paddleocr_vl", "hy_v4_vl"), _sections(2, 3, 3)),
    **dict.fromkeys(("glm4v", "glm46v", "glm_ocr", "cosmos3_edge"), _sections(2, 3, 3)),
}


class Result(NamedTuple):
    gets: list[str]  # of `COLUMNS`, "no logits", and "image" if one went through it
    error: float  # the greatest, relative, of the logits, the loss and the gradients
    seconds: float  # that `accelerate` took


def _tiny(default, needs, vision_needs):
    """The arguments for a small config like this one."""
    kind, options = type(default), {}
    declared = inspect.signature(kind).parameters
    for name, value in vars(default).items():
        if isinstance(value, PreTrainedConfig):
            options[name] = type(value)(
                **_tiny(value, vision_needs if "vision" in name else needs, {})
            )
        elif name in SIZES and (type(value) is int or (value is None and name in _UNSET)):
            options[name] = SIZES[name]
        elif (name.endswith("token_id") and type(value) is int and value >= VOCABULARY) or (
            name.endswith("token_id") and isinstance(value, list)
        ):
            options[name] = VOCABULARY - 1
    if "qk_rope_head_dim" in options:
        options.pop("head_dim", None)
    options = {name: value for name, value in options.items() if name in declared}
    return options | {name: value for name, value in needs.items() if hasattr(default, name)}


def build(family, name):
    kind = getattr(transformers, name)
    needs, default = NEEDS.get(family, {}), CONFIG_MAPPING[family]()
    _, vision_needs = images.FAMILIES.get(family, (None, {}))
    if vision_needs:
        needs = needs | {"mm_tokens_per_image": 4}
        if default.vision_config is None:
            default = CONFIG_MAPPING[family](vision_config={})
    config = CONFIG_MAPPING[family](**_tiny(default, needs, vision_needs))
    if vision_needs:
        config.image_token_id = images.TOKEN
    if not isinstance(config, kind.config_class):
        config = config.get_text_config()
    with torch.device("meta"):
        count = kind(copy.deepcopy(config)).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"{count:,} parameters is not tiny")
    torch.manual_seed(0)
    model = kind(config).float()
    # Without noise, a wrong use of a norm's weight would not show. With it, Dory is so ill
    # conditioned that its own gradients in fp32 and fp64 differ by a fifth.
    for parameter in () if family == "dory" else model.parameters():
        parameter.data += (0.2 if parameter.dim() == 1 else 0.05) * torch.randn_like(parameter)
    return model


def outcomes(model):
    """Of a padded training step and of inference, from the same seed for dropout."""
    ids = torch.randint(3, 100, (2, 12), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[0, -3:] = 0
    inputs = images.with_image(
        model, {"input_ids": ids, "attention_mask": mask, "use_cache": False}
    )
    is_ignored = (inputs["input_ids"] == images.TOKEN) | (mask == 0)
    torch.manual_seed(0)
    output = model.train()(**inputs, labels=ids.masked_fill(is_ignored, -100))
    (loss := output.loss).backward()
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    with torch.no_grad():
        found["logits of the step"] = output.logits.detach()
        found |= {"loss": loss.detach(), "logits": model.eval()(**inputs).logits}
    if not all(each.isfinite().all() for each in found.values()):
        raise ValueError("its results are not finite")
    return found


def compare(model, expected):
    """Accelerates the model, whose stock `outcomes` are `expected`."""
    start = time.process_time()
    summary = opreg.accelerate(model)
    seconds = time.process_time() - start
    deferred = []

    def note(module, args, output):
        deferred.extend((is_unread(output.logits), is_packed(output.logits)))

    model.register_forward_hook(note)
    with opreg.record() as log:
        found = outcomes(model)
    assert found.keys() == expected.keys()
    # Some gradients, as of a key's bias, are zero but for rounding.
    floor = 1e-3 * max(each.norm() for name, each in expected.items() if "." in name)
    errors = [(found[n] - each).norm() / (each.norm() + floor) for n, each in expected.items()]
    gets = [name for name, op in COLUMNS.items() if any(re.search(op, row.op) for row in log.rows)]
    gets += ["no logits"] * deferred[0] + ["no padding"] * deferred[1]
    assert deferred[1] == summary.padding.startswith("skipped"), summary.padding
    towers = [each for name, each in expected.items() if re.search("vision|visual", name)]
    gets += ["image"] * any(each.any() for each in towers)
    return Result(gets, max(errors).item(), seconds)


def stock_and_expected(family, name):
    model = build(family, name)
    return model, outcomes(copy.deepcopy(model))
