"""Loads a model's tokenizer, with its chat template and the tokens that end a text."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models

from batchrun.checkpoints.checkpoint import Checkpoint
from batchrun.checkpoints.gguf_file import GgufCheckpoint
from batchrun.checkpoints.single_file import FileCheckpoint
from batchrun.core.errors import one_line
from batchrun.runtime.prompts.chat import ChatTemplate
from batchrun.runtime.prompts.gguf_tokenizer import gguf_tokenizer, usual_ends
from batchrun.runtime.prompts.spikewhale import spikewhale_tokenizer
from batchrun.runtime.prompts.tekken import fix_tekken_splitting, tekken_tokenizer

_PROBE = "the rent of the month"
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end_of_turn|>")
_LULU_SYSTEM = "You are a helpful assistant. Answer directly and naturally."
_LULU_ENDS = ("<|im_end|>", "<|endoftext|>", "</s>")
_TURNS = (
    "{% for m in messages %}<|im_start|>{{ ROLE % m.role + '\\n' + m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ ROLE % 'assistant' + '\\n' }}{% endif %}"
)
_LULU_CHAT, _QUAZIMOTO_CHAT = _TURNS.replace("ROLE", "'%s'"), _TURNS.replace("ROLE", "'<|%s|>'")


@dataclass(frozen=True)
class LoadedTokenizer:
    backend: Tokenizer
    chat: ChatTemplate | None = None
    ends: frozenset[int] = frozenset()
    chat_ends: frozenset[int] = frozenset()  # Those that end only a reply.
    system: str | None = None  # The message for chats that have none.
    absence: str | None = None  # Why the backend is an empty stand-in.


def load_tokenizer(checkpoint: Checkpoint, day: str | None, picture: str | None = None) -> LoadedTokenizer:
    """`picture` is as for ChatTemplate."""
    try:
        loaded = (
            _of_single_file(checkpoint, day)
            if isinstance(checkpoint, FileCheckpoint)
            else _of_stock(checkpoint, day, picture)
        )
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise checkpoint.refusal(f"cannot load the tokenizer or its chat template: {one_line(error)}") from error
    loaded.backend.no_truncation()
    loaded.backend.no_padding()
    return loaded


def _of_stock(checkpoint: Checkpoint, day: str | None, picture: str | None) -> LoadedTokenizer:
    stock = _stock_tokenizer(checkpoint)
    _check_round_trip(stock.backend_tokenizer)
    if checkpoint.template_file or checkpoint.adapter_folder or not stock.chat_template:
        stock.chat_template = _by_name(checkpoint.chat_template()) or stock.chat_template
    chat = ChatTemplate(stock, day, picture) if stock.chat_template else None
    chat_ends = _turn_ends(chat, stock.backend_tokenizer) if chat else frozenset()
    ends = {*checkpoint.eos_token_ids(), stock.eos_token_id}
    if checkpoint.adapter_folder:
        ends.update(checkpoint.adapter_folder.eos_token_ids())
    if isinstance(checkpoint, GgufCheckpoint):
        ends.update(usual_ends(stock.backend_tokenizer))
    return LoadedTokenizer(stock.backend_tokenizer, chat, _writable(ends, checkpoint), _writable(chat_ends, checkpoint))


def _stock_tokenizer(checkpoint: Checkpoint) -> Any:
    """Return the tokenizer of transformers. An adapter was trained with the one in its own folder, if it has one."""
    from transformers import AutoConfig

    adapter_folder = checkpoint.adapter_folder
    is_gguf = isinstance(checkpoint, GgufCheckpoint)
    is_chosen = isinstance(checkpoint, GgufCheckpoint) and checkpoint.has_other_tokenizer
    if adapter_folder and adapter_folder.path_of("tokenizer.json") and not is_chosen:
        # transformers chooses the tokenizer's class by the model's config, which a PEFT folder lacks.
        config = None if is_gguf else AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        return _from_folder(adapter_folder.folder, config)

    if isinstance(checkpoint, GgufCheckpoint) and not is_chosen:
        stock = gguf_tokenizer(checkpoint)
    elif checkpoint.has_only_tekken:
        stock = tekken_tokenizer(checkpoint)
    else:
        stock = _from_folder(checkpoint.folder)
    if adapter_folder:
        for name, token in _named_tokens(adapter_folder).items():
            if stock.backend_tokenizer.token_to_id(token) is not None:
                setattr(stock, name, token)
    return stock


def _from_folder(folder: Path, config: Any = None) -> Any:
    from transformers import AutoTokenizer

    # Once mistral-common is installed, transformers prefers it for a folder with tekken.json, and it gives no offsets.
    # Naming fix_mistral_regex turns that off, and also a warning about the fault that the next line fixes.
    stock = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False, fix_mistral_regex=False)
    fix_tekken_splitting(stock.backend_tokenizer)
    return stock


def _turn_ends(chat: ChatTemplate, tokenizer: Tokenizer) -> frozenset[int]:
    """Return the tokens with which the template ends a turn. Many fine-tuned models do not list theirs as EOS."""
    added = {token.content: index for index, token in tokenizer.get_added_tokens_decoder().items()}
    return frozenset(added[text] for text in _TURN_ENDS if text in added and text in chat.source)


def _writable(tokens: Iterable[int | None], checkpoint: Checkpoint) -> frozenset[int]:
    """Return those of the tokens that the model has a logit for."""
    vocab_size = checkpoint.vocab_size() or math.inf
    return frozenset(token for token in tokens if token is not None and 0 <= token < vocab_size)


def _named_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the texts of the special tokens that a chat template may use, such as `eos_token`."""
    settings = checkpoint.read_json("tokenizer_config.json") | checkpoint.read_json("special_tokens_map.json")
    named = {name: settings[name] for name in ("bos_token", "eos_token", "pad_token") if settings.get(name)}
    return {name: token["content"] if type(token) is dict else token for name, token in named.items()}


def _by_name(template: Any) -> Any:
    """Turn a stored list of named templates into the dict that transformers takes."""
    if type(template) is list:
        return {entry["name"]: entry["template"] for entry in template}
    return template


def _check_round_trip(tokenizer: Tokenizer) -> None:
    """One that lacks these letters gives other text, which proves nothing."""
    back = tokenizer.decode(tokenizer.encode(_PROBE, add_special_tokens=False).ids)
    if back.split() != _PROBE.split() and re.sub("[ Ġ▁]", "", back) == _PROBE.replace(" ", ""):
        raise ValueError(
            f"it turns {_PROBE!r} into {back!r}; upgrade transformers to 5.22 or later, or set tokenizer_class to "
            "PreTrainedTokenizerFast in tokenizer_config.json"
        )


def _of_single_file(checkpoint: FileCheckpoint, day: str | None) -> LoadedTokenizer:
    if checkpoint.no_tokenizer:
        return LoadedTokenizer(Tokenizer(models.BPE()), absence=checkpoint.no_tokenizer)
    from transformers import PreTrainedTokenizerFast

    described = checkpoint.read_json("tokenizer.json")
    is_spikewhale = "model" not in described and "vocab" in described
    path = checkpoint.path_of("tokenizer.json")
    backend = spikewhale_tokenizer(described) if is_spikewhale else Tokenizer.from_file(str(path))

    def ids(*tokens: str) -> list[int]:
        return [id_ for id_ in map(backend.token_to_id, tokens) if id_ is not None]

    def chat(template: Any, **tokens: str) -> ChatTemplate:
        template = _by_name(template)
        holder = Tokenizer(models.BPE())  # Only the template is used, and transformers would add tokens to ours.
        return ChatTemplate(PreTrainedTokenizerFast(tokenizer_object=holder, chat_template=template, **tokens), day)

    if checkpoint.options.model_code:
        ends, chat_ends = frozenset(ids("<eos>", "<|endoftext|>")), frozenset(ids("<|im_end|>"))
        return LoadedTokenizer(
            backend, chat(checkpoint.chat_template() if checkpoint.template_file else _QUAZIMOTO_CHAT), ends, chat_ends
        )
    named = _named_tokens(checkpoint)
    ends = frozenset(ids(named.get("eos_token", ""), *_LULU_ENDS)[:1])
    return LoadedTokenizer(backend, chat(checkpoint.chat_template() or _LULU_CHAT, **named), ends, system=_LULU_SYSTEM)
