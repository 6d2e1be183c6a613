"""A small model with random weights for any architecture of transformers, cut down from its default config."""

import copy
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

MAX_WEIGHTS = 130_000_000
LAYERS = 4
LENGTHS = {"input_ids": 12, "input_values": 4000, "input_features": 48}
# These can shrink alone. The widths below depend on each other, and some models take only their own.
COUNTS = {
    128: "vocab_size decoder_vocab_size vocab_size_per_layer_input",
    32: "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size d_ff n_inner "
    "encoder_ffn_dim decoder_ffn_dim",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size",
    5: "sliding_window",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts attention_chunk_size local_attention index_topk",
    2: "num_experts_per_tok moe_k moe_topk zero_expert_num",
    1: "n_group topk_group",
    1.5: "attn_logit_softcapping",
}
WIDTHS = {
    64: "hidden_size d_model n_embd embed_dim dim embedding_size word_embed_proj_dim lru_width",
    32: "image_size",
    24: "max_source_positions",
    16: "head_dim global_head_dim d_kv kv_lora_rank q_lora_rank v_head_dim qk_head_dim mamba_d_head mamba_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim patch_size num_mel_bins hidden_size_per_layer_input mamba_n_heads "
    "mamba_num_heads mamba_d_state ssm_state_size linear_key_head_dim linear_value_head_dim",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads window_size "
    "chunk_size mamba_chunk_size",
    2: "num_key_value_heads",
    0.15: "initializer_range init_std",  # so that attention is far from uniform
}
DEPTHS = ["num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers"]
TASKS = {
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForSpeechSeq2Seq": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "AutoModelForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModel": modeling_auto.MODEL_MAPPING_NAMES,
}
ARCHITECTURES = list(dict.fromkeys(name for names in TASKS.values() for name in names))


def by_field(table):
    return {field: value for value, fields in table.items() for field in fields.split()}


def shrunk(fields, sizes, cuts_depth):
    small = {}
    for name, value in fields.items():
        if isinstance(value, dict) and name.endswith("_config") and name != "per_layer_config":
            value = shrunk(value, sizes, cuts_depth)
        elif name in sizes and (type(value) in (int, float) or (value is None and name == "head_dim")):
            value = sizes[name]
        elif name.endswith(("token_id", "token_index")) and isinstance(value, list | int):
            value = {"pad": 0, "bos": 1, "eos": 2}.get(name[:3], 127) if value not in range(100) else value
        small[name] = value
    if "kv_lora_rank" in small.keys() & sizes.keys():
        small |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in small else {})
    for name in DEPTHS if cuts_depth else ():
        if isinstance(depth := small.get(name), int) and depth > LAYERS:
            per_layer = {key: own for key, own in small.items() if isinstance(own, list) and len(own) == depth}
            small |= {key: first_layers(own) for key, own in per_layer.items()} | {name: LAYERS}
    return small


def first_layers(kinds):
    """Ending on a kind of layer that the others lack, if there is one."""
    return [*kinds[: LAYERS - 1], next((kind for kind in kinds if kind not in kinds[: LAYERS - 1]), kinds[LAYERS - 1])]


def build(name, config, implementation):
    auto = getattr(transformers, next(task for task, names in TASKS.items() if name in names))
    torch.manual_seed(0)
    return auto.from_config(copy.deepcopy(config), attn_implementation=implementation).float().eval()


def working_config(name):
    """The first way of shrinking under which eager attention runs, or None."""
    narrow = by_field(COUNTS) | by_field(WIDTHS)
    for sizes in narrow, narrow | {"num_key_value_heads": 4}, by_field(COUNTS):
        for cuts_depth in True, False:
            try:
                default = transformers.AutoConfig.for_model(name)
                fields = shrunk(default.to_dict(), sizes, cuts_depth)
                config = type(default)(**{key: fields[key] for key in fields.keys() - {"model_type"}})
                with torch.device("meta"):
                    is_small = build(name, config, "eager").num_parameters() < MAX_WEIGHTS
                if is_small:
                    model = build(name, config, "eager")
                    model(**inputs_for(model))
                    return config
            except Exception:
                continue
    return None


def inputs_for(model):
    """Two sequences, images or sounds: the same every time."""
    draw, config, kind = torch.Generator().manual_seed(1), model.config, model.main_input_name
    takes = inspect.signature(model.forward).parameters
    side = config.image_size if isinstance(getattr(config, "image_size", None), int) else 32
    image = 2, getattr(config, "num_channels", 3), side, side
    bins, length = getattr(config, "num_mel_bins", 80), LENGTHS.get(kind)
    shapes = {
        "pixel_values": image,
        "input_values": (2, length),
        "input_features": (2, bins, length) if hasattr(config, "max_source_positions") else (2, length, bins),
    }
    if kind == "input_ids":
        inputs = {kind: torch.randint(3, 100, (2, length), generator=draw)}
        if "pixel_values" in takes and hasattr(model, "text_model") and hasattr(model, "vision_model"):
            inputs["pixel_values"] = torch.randn(image, generator=draw)
    else:
        inputs = {kind: torch.randn(shapes[kind], generator=draw)}
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = torch.randint(3, 100, (2, 7), generator=draw)
    return inputs
