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

_ROUND_TRIP_TEXT = "the rent of the month"
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end_of_turn|>")

# For single-file models without a template. Lulu's is ChatML, and Quazimoto's is ChatML with roles like <|user|>.
_CHATML_WITH_ROLE_FORMAT = (
    "{% for m in messages %}<|im_start|>{{ ROLE % m.role + '\\n' + m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ ROLE % 'assistant' + '\\n' }}{% endif %}"
)
_LULU_CHAT = _CHATML_WITH_ROLE_FORMAT.replace("ROLE", "'%s'")
_QUAZIMOTO_CHAT = _CHATML_WITH_ROLE_FORMAT.replace("ROLE", "'<|%s|>'")
_LULU_SYSTEM = "You are a helpful assistant. Answer directly and naturally."
_LULU_ENDS = ("<|im_end|>", "<|endoftext|>", "</s>")


@dataclass(frozen=True)
class LoadedTokenizer:
    """A tokenizer, with all else that a model's files say about its texts."""

    backend: Tokenizer
    chat: ChatTemplate | None = None
    ends: frozenset[int] = frozenset()  # The tokens that end any text.
    chat_ends: frozenset[int] = frozenset()  # Those that end only a reply in a chat.
    system: str | None = None  # The system message for chats that have none.
    absence: str | None = None  # Why the backend is an empty stand-in, if it is.


def load_tokenizer(checkpoint: Checkpoint, day: str | None, picture: str | None = None) -> LoadedTokenizer:
    """Return the checkpoint's tokenizer, or raise Refusal. `day` and `picture` are as for ChatTemplate."""
    try:
        if isinstance(checkpoint, FileCheckpoint):
            loaded = _load_for_single_file(checkpoint, day)
        else:
            loaded = _load_with_transformers(checkpoint, day, picture)
    except Exception as error:  # The tokenizers library raises bare Exceptions.
        raise checkpoint.refusal(f"cannot load the tokenizer or its chat template: {one_line(error)}") from error
    loaded.backend.no_truncation()
    loaded.backend.no_padding()
    return loaded


def _load_with_transformers(checkpoint: Checkpoint, day: str | None, picture: str | None) -> LoadedTokenizer:
    """Load the tokenizer of a model's folder or of a GGUF file."""
    wrapper = _transformers_tokenizer(checkpoint)
    backend = wrapper.backend_tokenizer
    _check_round_trip(backend)

    if checkpoint.template_file or checkpoint.adapter_folder or not wrapper.chat_template:
        wrapper.chat_template = _by_name(checkpoint.chat_template()) or wrapper.chat_template
    chat = ChatTemplate(wrapper, day, picture) if wrapper.chat_template else None
    chat_ends = _turn_ends(chat, backend) if chat else frozenset()

    ends = {*checkpoint.eos_token_ids(), wrapper.eos_token_id}
    if checkpoint.adapter_folder:
        ends.update(checkpoint.adapter_folder.eos_token_ids())
    if isinstance(checkpoint, GgufCheckpoint):
        ends.update(usual_ends(backend))
    return LoadedTokenizer(backend, chat, ends=_writable(ends, checkpoint), chat_ends=_writable(chat_ends, checkpoint))


def _transformers_tokenizer(checkpoint: Checkpoint) -> Any:
    """Return the tokenizer of transformers. An adapter was trained with the one in its own folder, if it has one."""
    from transformers import AutoConfig

    adapter_folder = checkpoint.adapter_folder
    is_gguf = isinstance(checkpoint, GgufCheckpoint)
    is_given_by_flag = isinstance(checkpoint, GgufCheckpoint) and checkpoint.has_other_tokenizer
    if adapter_folder and adapter_folder.path_of("tokenizer.json") and not is_given_by_flag:
        # transformers chooses the tokenizer's class by the model's config, which a PEFT folder lacks.
        config = None if is_gguf else AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        return _from_folder(adapter_folder.folder, config)

    if isinstance(checkpoint, GgufCheckpoint) and not is_given_by_flag:
        wrapper = gguf_tokenizer(checkpoint)
    elif checkpoint.has_only_tekken:
        wrapper = tekken_tokenizer(checkpoint)
    else:
        wrapper = _from_folder(checkpoint.folder)
    if adapter_folder:
        for name, token in _named_tokens(adapter_folder).items():
            if wrapper.backend_tokenizer.token_to_id(token) is not None:
                setattr(wrapper, name, token)
    return wrapper


def _from_folder(folder: Path, config: Any = None) -> Any:
    """Return the tokenizer of transformers from a folder's files."""
    from transformers import AutoTokenizer

    # Once mistral-common is installed, transformers prefers it for a folder with tekken.json, and it gives no offsets.
    # Naming fix_mistral_regex turns that off, and also a warning about the fault that the next line fixes.
    wrapper = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False, fix_mistral_regex=False)
    fix_tekken_splitting(wrapper.backend_tokenizer)
    return wrapper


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
    """Raise ValueError if the tokenizer loses a text's spaces, as one does that was loaded with the wrong class."""
    token_ids = tokenizer.encode(_ROUND_TRIP_TEXT, add_special_tokens=False).ids
    decoded = tokenizer.decode(token_ids)
    has_same_words = decoded.split() == _ROUND_TRIP_TEXT.split()
    # A tokenizer that lacks these letters gives other text, which proves nothing.
    without_spaces = re.sub("[ Ġ▁]", "", decoded)  # Byte-level BPE and SentencePiece each have a sign for a space.
    has_same_letters = without_spaces == _ROUND_TRIP_TEXT.replace(" ", "")
    if has_same_letters and not has_same_words:
        raise ValueError(
            f"it turns {_ROUND_TRIP_TEXT!r} into {decoded!r}; upgrade transformers to 5.22 or later, or set "
            "tokenizer_class to PreTrainedTokenizerFast in tokenizer_config.json"
        )


def _load_for_single_file(checkpoint: FileCheckpoint, day: str | None) -> LoadedTokenizer:
    """Load the tokenizer of a Lulu model, or of a Quazimoto model, which runs with --model-code."""
    if checkpoint.no_tokenizer:
        return LoadedTokenizer(Tokenizer(models.BPE()), absence=checkpoint.no_tokenizer)

    definition = checkpoint.read_json("tokenizer.json")
    is_spikewhale = "model" not in definition and "vocab" in definition
    if is_spikewhale:
        backend = spikewhale_tokenizer(definition)
    else:
        backend = Tokenizer.from_file(str(checkpoint.path_of("tokenizer.json")))

    if checkpoint.options.model_code:
        template = checkpoint.chat_template() if checkpoint.template_file else _QUAZIMOTO_CHAT
        return LoadedTokenizer(
            backend,
            _standalone_template(template, day, named_tokens={}),
            ends=frozenset(_known_ids(backend, "<eos>", "<|endoftext|>")),
            chat_ends=frozenset(_known_ids(backend, "<|im_end|>")),
        )

    named_tokens = _named_tokens(checkpoint)
    possible_ends = _known_ids(backend, named_tokens.get("eos_token", ""), *_LULU_ENDS)
    return LoadedTokenizer(
        backend,
        _standalone_template(checkpoint.chat_template() or _LULU_CHAT, day, named_tokens),
        ends=frozenset(possible_ends[:1]),
        system=_LULU_SYSTEM,
    )


def _known_ids(tokenizer: Tokenizer, *tokens: str) -> list[int]:
    """Return the ids of those of the tokens that the vocabulary has."""
    token_ids = [tokenizer.token_to_id(token) for token in tokens]
    return [token_id for token_id in token_ids if token_id is not None]


def _standalone_template(template: Any, day: str | None, named_tokens: dict[str, str]) -> ChatTemplate:
    """Return a chat template that an empty tokenizer holds, since transformers would add tokens to the real one."""
    from transformers import PreTrainedTokenizerFast

    empty = Tokenizer(models.BPE())
    wrapper = PreTrainedTokenizerFast(tokenizer_object=empty, chat_template=_by_name(template), **named_tokens)
    return ChatTemplate(wrapper, day)
