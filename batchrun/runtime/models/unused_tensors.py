"""Decides whether the tensors that a model did not load are harmless, or mean that its answers would be wrong."""

import re
from collections.abc import Callable, Iterable
from typing import Any

# Older checkpoints store these buffers, which can be recomputed from the config.
_BUFFERS = (
    r"(original_)?inv_freq|(cos|sin)_cached|freqs_cis|position_ids|causal_mask|masked_bias|(attn|attention)\.bias"
    r"|embed_positions\.(weights|_float_tensor)|decoder\.version|_extra_state"
)
# Only a quantised KV cache needs these scales, and batchrun's cache is not quantised.
_CACHE_SCALES = r"(k|v|kv)_scale|[kv]_bmm_quantizer\._amax"
# These modules read the hidden states, but do not affect the next token's logits.
_OTHER_HEADS = r"mtp(_\w+)?|nextn|medusa_head|v_head|value_head|multiple_choice_head|pooler|talker|token2wav"
# These modules turn images or sound into embeddings. Text never passes through them.
_TOWERS = (
    r"visual|(vision|audio|image|video|speech)_\w+|embed_(vision|audio)|embed_tokens_extend"
    r"|multi_modal_projector|mm_projector|connector"
)
_HARMLESS_TENSOR = re.compile(rf"(^|\.)({_BUFFERS}|{_CACHE_SCALES})$")
_HARMLESS_MODULE = re.compile(rf"(^|\.)({_OTHER_HEADS}|{_TOWERS})(\.|$)")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
# These name endings belong to the scales and zero points of quantised weights.
_QUANTISATION = re.compile(r"(_scale(_\w+)?|scales|zeros|zero_point|absmax|_amax|SCB)$")

QUANTISED_REMEDY = "give the unquantised model, or one in FP8, compressed-tensors, GPTQ, AWQ or GGUF of a tuned family"


def problem_with_unused(names: Iterable[str], is_zero: Callable[[str], bool], hf_config: Any = None) -> str | None:
    """Return an error message if the model would answer wrongly without the named tensors, and otherwise None.

    `is_zero(name)` says whether a tensor is all zeros.
    """
    prediction_layers = _prediction_layers(hf_config)
    needed = sorted(name for name in names if not _is_safe_to_ignore(name, is_zero, prediction_layers))
    if not needed:
        return None

    scales = [name for name in needed if _QUANTISATION.search(name)]
    more = f" and {len(needed) - 1} more" if len(needed) > 1 else ""
    example = scales[0] if scales else needed[0]
    problem = f"its config has no place for the weight {example}{more}"
    if scales:
        return f"{problem}: it is quantised in a format that batchrun lacks, such as ModelOpt's; {QUANTISED_REMEDY}"
    return f"{problem}, and it would answer wrongly without; check that the config belongs to these weights"


def _is_safe_to_ignore(name: str, is_zero: Callable[[str], bool], prediction_layers: range) -> bool:
    """Return whether the next token's logits are the same without this tensor."""
    if _HARMLESS_TENSOR.search(name) or _HARMLESS_MODULE.search(name):
        return True
    layer = _LAYER.search(name)
    if layer and int(layer[1]) in prediction_layers:
        return True
    # Old GPTQ tools save an all-zero bias for every module that has no bias.
    return name.endswith(".bias") and is_zero(name)


def _prediction_layers(hf_config: Any) -> range:
    """Return the indices of the multi-token-prediction layers, which DeepSeek and GLM store after the last layer."""
    if hf_config is None:
        return range(0)
    config = hf_config.get_text_config()
    count = getattr(config, "num_nextn_predict_layers", None) or getattr(config, "num_mtp_layers", None) or 0
    return range(config.num_hidden_layers, config.num_hidden_layers + count)
