"""One tiny image, of four tokens, for the vision-language families of transformers."""

import inspect

import torch

TOKEN, PLACES = 126, slice(2, 6)


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _whole(vision):
    return {"pixel_values": _noise(1, 3, vision.image_size, vision.image_size)}


def _sized(vision):
    return _whole(vision) | {"image_sizes": torch.tensor([[vision.image_size] * 2])}


def _grid(vision):
    width = 3 * vision.temporal_patch_size * vision.patch_size**2
    return {"pixel_values": _noise(16, width), "image_grid_thw": torch.tensor([[1, 4, 4]])}


def _patches(vision):
    """With padding after them."""
    places = torch.cartesian_prod(torch.arange(4), torch.arange(4))
    places = torch.cat([places, -torch.ones_like(places[:4])])[None]
    return {"pixel_values": _noise(1, 20, 3 * vision.patch_size**2), "image_position_ids": places}


_SQUARE = {"image_size": 8, "patch_size": 4}
_QWENS = "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"
_LLAMA4 = {"vision_output_dim": 64, "projector_input_dim": 64, "projector_output_dim": 64}
# What makes a family's inputs, and the settings of its vision config that go with them.
FAMILIES = {
    **dict.fromkeys(
        _QWENS,
        (_grid, {"patch_size": 2, "fullatt_block_indexes": [1], "deepstack_visual_indexes": [0]}),
    ),
    **dict.fromkeys(("llava", "paligemma", "gemma3"), (_whole, _SQUARE)),
    "mistral3": (_sized, _SQUARE | {"image_size": 16}),
    "gemma4": (_patches, {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 8}),
    "llama4": (_whole, _SQUARE | _LLAMA4 | {"image_size": 16, "intermediate_size": 256}),
}


def with_image(model, inputs):
    """The inputs, with an image in the last text if the model can be given one."""
    config = model.config
    if config.model_type not in FAMILIES:
        return inputs
    ids = inputs["input_ids"].clone()
    ids[-1, PLACES] = TOKEN
    names = {"token_type_ids", "mm_token_type_ids"} & inspect.signature(
        model.forward
    ).parameters.keys()
    kinds = dict.fromkeys(names, (ids == TOKEN).long())
    return (
        inputs | {"input_ids": ids} | kinds | FAMILIES[config.model_type][0](config.vision_config)
    )
