"""Small models of each family that `opreg.accelerate` knows, and ways to compare them."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import opreg

VOCABULARY = 96
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
WINDOW = {"sliding_window": 5}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
CAPPED = ALTERNATING | {"final_logit_softcapping": 3.0, "query_pre_attn_scalar": 16}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    "llama": {},
    "mistral": WINDOW,
    "qwen2": ALTERNATING | {"use_sliding_window": True},
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma": {},
    "gemma2": CAPPED | {"attn_logit_softcapping": 2.0},
    "gemma3_text": CAPPED,
    "deepseek_v3": EXPERTS
    | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
    | {"q_lora_rank": 32, "kv_lora_rank": 32, "num_key_value_heads": 4}
    | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 16, "v_head_dim": 16},
}
SCALED = {"granite": {"logits_scaling": 3.0}, "cohere": {"logit_scale": 0.3}}


def build(family="llama", attention=None, **options):
    """In training mode. Norms and biases are random too, or a wrong use of them would not show."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SIZES | (FAMILIES | SCALED)[family] | options)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.train()


def with_lora(model):
    """In place, on each linear layer but the head."""
    from peft import LoraConfig, inject_adapter_in_model

    torch.manual_seed(1)
    config = LoraConfig(r=4, lora_alpha=6, init_lora_weights=False, target_modules="all-linear")
    return inject_adapter_in_model(config, model)


def pair(family="llama", fused_loss=True, **options):
    """A stock model, and an accelerated copy of it."""
    stock = build(family, **options)
    model = copy.deepcopy(stock)
    opreg.accelerate(model, fused_loss)
    return stock, model


def tokens(batch=2, length=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, VOCABULARY, (batch, length), generator=generator)


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    assert found
    return found


def step(model, ids=None, **options):
    """The loss and every gradient of one training step."""
    ids = (tokens() if ids is None else ids).to(next(model.parameters()).device)
    loss = model(input_ids=ids, **{"labels": ids} | options).loss
    loss.backward()
    return {"loss": loss.detach(), **gradients(model)}


@torch.no_grad()
def logits(model, **options):
    return model(tokens().to(next(model.parameters()).device), **options).logits


def is_unread(logits):
    """Whether they have yet to be computed."""
    return logits.requires_grad and getattr(logits, "source", None) is not None


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)


def ops_in(call):
    """The result, and the names of opreg's ops that were called."""
    with opreg.record() as log:
        result = call()
    return result, {row.op for row in log.rows}


def assert_same(stock, model, *ops, **options):
    """Both infer and train alike, and `model`'s training step goes through these ops."""
    assert_close(logits(model), logits(stock))
    found, called = ops_in(lambda: step(model, **options))
    assert_close(found, step(stock, **options))
    assert called >= set(ops)
    return called
