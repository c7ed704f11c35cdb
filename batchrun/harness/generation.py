"""Translates a task's `generation_kwargs`, which are those of transformers' `generate`, into a request's settings."""

from typing import Any

from batchrun.core.errors import Refusal

# These apply to any generation. Each maps transformers' name to batchrun's.
_ALWAYS = {"repetition_penalty": "repetition_penalty", "no_repeat_ngram_size": "no_repeat_ngram"}
_WHEN_SAMPLING = ("top_k", "top_p", "min_p")
_DEFAULT_TOP_K = 50  # transformers samples among this many tokens, unless something says otherwise.
# batchrun cannot do what these ask for, unless they have these values.
_NEUTRAL_VALUES = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "length_penalty": 1,
    "typical_p": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "early_stopping": False,
    "bad_words_ids": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "forced_eos_token_id": None,
    "penalty_alpha": None,
}


def sampling_settings(task_kwargs: dict[str, Any], model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the settings for a task's normalised `generation_kwargs`, without its limit and its stop strings.

    `model_kwargs` is the model's generation_config.json. As in transformers, it supplies what the task leaves out.
    """
    known = {"do_sample", "temperature", *_ALWAYS, *_WHEN_SAMPLING, *_NEUTRAL_VALUES}
    unknown = task_kwargs.keys() - known
    if unknown:
        raise Refusal(f"the task's generation_kwargs have {min(unknown)}, which batchrun cannot honour; remove it")
    kwargs = {name: value for name, value in (model_kwargs | task_kwargs).items() if value is not None}
    for name, neutral in _NEUTRAL_VALUES.items():
        if kwargs.get(name, neutral) not in (neutral, []):
            source = "the task's generation_kwargs" if name in task_kwargs else "the model's generation_config.json"
            raise Refusal(f"batchrun cannot honour {name} in {source}; turn it off with --gen_kwargs {name}={neutral}")

    settings = {our_name: kwargs[name] for name, our_name in _ALWAYS.items() if name in kwargs}
    if task_kwargs["do_sample"]:
        if not task_kwargs.get("temperature"):
            raise Refusal("the task's generation_kwargs have do_sample, and need a temperature above 0; give one")
        settings |= {"temperature": task_kwargs["temperature"], "top_k": _DEFAULT_TOP_K}
        settings |= {name: kwargs[name] for name in _WHEN_SAMPLING if name in kwargs}
    return settings
