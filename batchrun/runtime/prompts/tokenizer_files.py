"""Loads a model's tokenizer, with its chat template and the tokens that end a text.

A `wrapper` here is a transformers tokenizer, and its `backend` is the `tokenizers.Tokenizer` inside it. Lulu and
Quazimoto are two model families whose checkpoint is a single file rather than a Hugging Face folder.
"""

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
_TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end_of_turn|>", "<turn|>", "<|end|>")

# The default templates for single-file models. Lulu uses ChatML, and Quazimoto uses ChatML with roles like <|user|>.
# ROLE is replaced below by a format string, which Jinja's % operator applies to the role's name.
_CHATML_WITH_ROLE_FORMAT = (
    "{% for m in messages %}<|im_start|>{{ ROLE % m.role + '\\n' + m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ ROLE % 'assistant' + '\\n' }}{% endif %}"
)
_LULU_CHAT = _CHATML_WITH_ROLE_FORMAT.replace("ROLE", "'%s'")
_QUAZIMOTO_CHAT = _CHATML_WITH_ROLE_FORMAT.replace("ROLE", "'<|%s|>'")
_LULU_SYSTEM = "You are a helpful assistant. Answer directly and naturally."
_LULU_ENDS = ("<|im_end|>", "<|endoftext|>", "</s>")  # The candidates for EOS, in order of preference.


@dataclass(frozen=True)
class LoadedTokenizer:
    """A tokenizer, together with the model's chat template, end tokens and default system message."""

    backend: Tokenizer
    chat: ChatTemplate | None = None
    ends: frozenset[int] = frozenset()  # The EOS tokens, which end any generation.
    chat_ends: frozenset[int] = frozenset()  # The tokens that end a generation only in a chat.
    start: int | None = None  # The token that training put before a text: BOS, or else EOS.
    system: str | None = None  # The system message for chats that have none.
    absence: str | None = None  # If the model has no tokenizer, this says why, and `backend` is an empty stand-in.


def load_tokenizer(checkpoint: Checkpoint, day: str | None, picture: str | None = None) -> LoadedTokenizer:
    """Return the checkpoint's tokenizer, or raise Refusal.

    `day` is the ISO date that the chat template sees as today. `picture` is the text that marks an image in a message.
    """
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
    wrapper = transformers_tokenizer(checkpoint)
    backend = wrapper.backend_tokenizer
    _check_round_trip(backend)

    # --chat-template or an adapter's folder may override the template that transformers loaded.
    if checkpoint.template_file or checkpoint.adapter_folder or not wrapper.chat_template:
        wrapper.chat_template = _templates_by_name(checkpoint.chat_template()) or wrapper.chat_template
    chat = ChatTemplate(wrapper, day, picture) if wrapper.chat_template else None
    chat_ends = _turn_ends(chat, backend) if chat else frozenset()

    ends = {*checkpoint.eos_token_ids(), wrapper.eos_token_id}
    if checkpoint.adapter_folder:
        ends.update(checkpoint.adapter_folder.eos_token_ids())
    if isinstance(checkpoint, GgufCheckpoint):
        ends.update(usual_ends(backend))
    return LoadedTokenizer(
        backend,
        chat,
        ends=_within_vocab(ends, checkpoint),
        chat_ends=_within_vocab(chat_ends, checkpoint),
        start=wrapper.eos_token_id if wrapper.bos_token_id is None else wrapper.bos_token_id,
    )


def transformers_tokenizer(checkpoint: Checkpoint) -> Any:
    """Load the transformers tokenizer. Prefer the one in an adapter's folder, since the adapter was trained with it."""
    from transformers import AutoConfig

    adapter_folder = checkpoint.adapter_folder
    is_gguf = isinstance(checkpoint, GgufCheckpoint)
    # For a GGUF file, --tokenizer overrides both the file's own tokenizer and the adapter's.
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
    if adapter_folder:  # The adapter may still choose its own BOS, EOS and padding from the existing tokens.
        for name, token in _named_tokens(adapter_folder).items():
            if wrapper.backend_tokenizer.token_to_id(token) is not None:
                setattr(wrapper, name, token)
    return wrapper


def _from_folder(folder: Path, config: Any = None) -> Any:
    """Load a transformers tokenizer from a folder's files."""
    from transformers import AutoTokenizer

    # If mistral-common is installed, transformers prefers it for a folder with tekken.json, but it gives no character
    # offsets. Passing `fix_mistral_regex` at all prevents that. It also silences a warning about Mistral's wrong
    # splitting pattern, which `fix_tekken_splitting` corrects.
    wrapper = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False, fix_mistral_regex=False)
    fix_tekken_splitting(wrapper.backend_tokenizer)
    return wrapper


def _turn_ends(chat: ChatTemplate, tokenizer: Tokenizer) -> frozenset[int]:
    """Return the tokens with which the template ends a turn. Many fine-tuned models do not list theirs as EOS."""
    added = {token.content: index for index, token in tokenizer.get_added_tokens_decoder().items()}
    if "<|channel|>" in chat.source:
        added.pop("<|end|>", None)  # In gpt-oss, that ends only one of a reply's messages.
    return frozenset(added[text] for text in _TURN_ENDS if text in added and text in chat.source)


def _within_vocab(tokens: Iterable[int | None], checkpoint: Checkpoint) -> frozenset[int]:
    """Keep only the token ids that the model can generate, which are those within its vocabulary size."""
    vocab_size = checkpoint.vocab_size() or math.inf  # If the size is unknown, there is no upper limit.
    return frozenset(token for token in tokens if token is not None and 0 <= token < vocab_size)


def _named_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the texts of the special tokens that a chat template may use, such as `eos_token`."""
    settings = checkpoint.read_json("tokenizer_config.json") | checkpoint.read_json("special_tokens_map.json")
    named = {name: settings[name] for name in ("bos_token", "eos_token", "pad_token") if settings.get(name)}
    # A token is stored either as its text or as a dict with the text under "content".
    return {name: token["content"] if type(token) is dict else token for name, token in named.items()}


def _templates_by_name(template: Any) -> Any:
    """Convert a stored list of named templates to the dict that transformers takes. Leave anything else as it is."""
    if type(template) is list:
        return {entry["name"]: entry["template"] for entry in template}
    return template


def _check_round_trip(tokenizer: Tokenizer) -> None:
    """Raise ValueError if the tokenizer loses a text's spaces, which happens if it is loaded with the wrong class."""
    token_ids = tokenizer.encode(_ROUND_TRIP_TEXT, add_special_tokens=False).ids
    decoded = tokenizer.decode(token_ids)
    has_same_words = decoded.split() == _ROUND_TRIP_TEXT.split()
    # Fail only if the letters survived. A vocabulary that lacks them also garbles the text, but is not wrongly loaded.
    without_spaces = re.sub("[ Ġ▁]", "", decoded)  # Byte-level BPE writes a space as Ġ, and SentencePiece as ▁.
    has_same_letters = without_spaces == _ROUND_TRIP_TEXT.replace(" ", "")
    if has_same_letters and not has_same_words:
        raise ValueError(
            f"it turns {_ROUND_TRIP_TEXT!r} into {decoded!r}; upgrade transformers to 5.22 or later, or set "
            "tokenizer_class to PreTrainedTokenizerFast in tokenizer_config.json"
        )


def _load_for_single_file(checkpoint: FileCheckpoint, day: str | None) -> LoadedTokenizer:
    """Load the tokenizer of a Lulu model, or of a Quazimoto model, which runs with --model-code."""
    if checkpoint.missing_tokenizer_reason:
        return LoadedTokenizer(Tokenizer(models.BPE()), absence=checkpoint.missing_tokenizer_reason)

    definition = checkpoint.read_json("tokenizer.json")
    is_spikewhale = "model" not in definition and "vocab" in definition
    if is_spikewhale:
        backend = spikewhale_tokenizer(definition)
    else:
        backend = Tokenizer.from_file(str(checkpoint.path_of("tokenizer.json")))

    if checkpoint.options.model_code:  # This is a Quazimoto model.
        template = checkpoint.chat_template() if checkpoint.template_file else _QUAZIMOTO_CHAT
        return LoadedTokenizer(
            backend,
            _standalone_template(template, day, named_tokens={}),
            ends=frozenset(_known_ids(backend, "<eos>", "<|endoftext|>")),
            chat_ends=frozenset(_known_ids(backend, "<|im_end|>")),
            start=next(iter(_known_ids(backend, "<bos>", "<eos>", "<|endoftext|>")), None),
        )

    named_tokens = _named_tokens(checkpoint)
    possible_ends = _known_ids(backend, named_tokens.get("eos_token", ""), *_LULU_ENDS)
    return LoadedTokenizer(
        backend,
        _standalone_template(checkpoint.chat_template() or _LULU_CHAT, day, named_tokens),
        ends=frozenset(possible_ends[:1]),
        start=next(iter(_known_ids(backend, named_tokens.get("bos_token", "")) + possible_ends), None),
        system=_LULU_SYSTEM,
    )


def _known_ids(tokenizer: Tokenizer, *tokens: str) -> list[int]:
    """Return the ids of the tokens, skipping any that are not in the vocabulary."""
    token_ids = [tokenizer.token_to_id(token) for token in tokens]
    return [token_id for token_id in token_ids if token_id is not None]


def _standalone_template(template: Any, day: str | None, named_tokens: dict[str, str]) -> ChatTemplate:
    """Attach the template to an empty tokenizer, because transformers would add tokens to the model's real one."""
    from transformers import PreTrainedTokenizerFast

    empty = Tokenizer(models.BPE())
    wrapper = PreTrainedTokenizerFast(
        tokenizer_object=empty, chat_template=_templates_by_name(template), **named_tokens
    )
    return ChatTemplate(wrapper, day)
