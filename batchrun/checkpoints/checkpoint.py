"""Finds a model's files, in a folder or on the Hugging Face hub, and reads its configs. It does not import torch.

`GgufCheckpoint` and `FileCheckpoint` extend `Checkpoint` to models that are a single file, and `EncoderCheckpoint` to
embedding models and classifiers.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchrun.core.errors import Refusal, one_line
from batchrun.core.stamps import Stamp, stamp_of

DEPTH_FILE = "depth_config.json"  # Describes the early exit of a model trained to answer from a shallow layer.
IMAGE_FILES = ("preprocessor_config.json", "processor_config.json")
# These are "spare" because they are not read if the model also has a tokenizer.json.
SPARE_VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "merges.txt")
VOCABULARY_FILES = ("tokenizer.json", *SPARE_VOCABULARY_FILES)
TEKKEN_FILE = "tekken.json"  # A vocabulary in Mistral's own format.
TOKENIZER_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
MODULES_FILE = "modules.json"  # Lists the steps of a sentence-transformers model.
TEMPLATE_FILE = "chat_template.jinja"
TOKENIZER_FILES = ("tokenizer.json", TEMPLATE_FILE, *TOKENIZER_SETTINGS_FILES)

_PROCESSOR_TEMPLATE = "chat_template.json"
_MODELOPT_FILE = "hf_quant_config.json"  # NVIDIA ModelOpt's quantisation config, which only vLLM reads.
_WEIGHT_INDEX = "model.safetensors.index.json"
_SINGLE_WEIGHTS = "model.safetensors"
# These are downloaded first, so that an unsupported model is rejected before its weights are downloaded.
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    TEMPLATE_FILE,
    _WEIGHT_INDEX,
    DEPTH_FILE,
    MODULES_FILE,
    _PROCESSOR_TEMPLATE,
    *IMAGE_FILES,
    *VOCABULARY_FILES,
    *TOKENIZER_SETTINGS_FILES,
)

_CAUSAL_ARCHITECTURE_SUFFIXES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "JevForDecision")
# A model name with one of these prefixes is a local path, and is never looked up on the hub.
PATH_PREFIXES = (".", "/", "~")


@dataclass(frozen=True)
class Checkpoint:
    """A model's files, in the layout of transformers."""

    name: str  # The path or hub name, as the user typed it.
    folder: Path
    commit: str | None = None  # The hub commit that the files come from, or None for a local model.
    template_file: Path | None = None  # The user's chat template, which replaces the model's own.
    adapter_folder: "Checkpoint | None" = None  # A PEFT folder. Its tokenizer and its template replace the model's.
    # Spare vocabulary files to leave out of the tokenizer's hash, because they were absent when the job first ran.
    unhashed_files: tuple[str, ...] = ()

    @property
    def default_precision(self) -> str | None:
        """The precision that suits the model on any device, or None to take the device's fastest."""
        return None

    @property
    def architecture(self) -> str:
        return str(self.read_json("config.json").get("model_type"))

    def precision_on(self, native_precision: str) -> str:
        """Return the precision to take by default, given the devices' fastest."""
        if native_precision == "fp16" and "gemma" in self.architecture:
            return "fp32"  # Gemma's activations overflow in fp16.
        return self.default_precision or native_precision

    def refusal(self, problem: str) -> Refusal:
        """Return an error that names this model."""
        return Refusal(f"model {self.name}: {problem}")

    def path_of(self, file_name: str) -> Path | None:
        """Return the path of one of the model's files, or None if it has no such file."""
        path = self.folder / file_name
        return path if path.exists() else None

    def read_json(self, file_name: str) -> dict[str, Any]:
        """Return the JSON object in one of the model's files, or an empty one if there is no such file."""
        try:
            path = self.path_of(file_name)
            content = json.loads(path.read_bytes()) if path else {}
        except (OSError, ValueError) as error:
            raise self.refusal(f"cannot read {file_name}: {one_line(error)}") from error
        if not isinstance(content, dict):
            raise self.refusal(f"{file_name} does not hold a JSON object")
        return content

    @property
    def has_vocabulary(self) -> bool:
        """Whether it has a vocabulary in one of the formats of transformers."""
        return any(self.path_of(file_name) for file_name in VOCABULARY_FILES)

    @property
    def has_only_tekken(self) -> bool:
        """Whether its only vocabulary is in Tekken, which is Mistral's own format."""
        return not self.has_vocabulary and self.path_of(TEKKEN_FILE) is not None

    def weight_names(self) -> list[str]:
        """Return the names that its safetensors files should have, whether or not they are there yet."""
        if (self.folder / _SINGLE_WEIGHTS).exists():
            return [_SINGLE_WEIGHTS]
        file_of_tensor = self.read_json(_WEIGHT_INDEX).get("weight_map", {})
        return sorted(set(file_of_tensor.values())) or [_SINGLE_WEIGHTS]

    def weight_files(self) -> list[Path]:
        """Return the paths of the weight files. Raise Refusal if any is missing."""
        files = [self.folder / name for name in self.weight_names()]
        for file in files:
            if not file.is_file():
                raise self.refusal(f"{file.name} is missing; batchrun reads weights in the safetensors format")
        return files

    def stamps(self) -> list[Stamp | None]:
        """Return the stamp (size and timestamps) of every file the model depends on, to detect changes cheaply."""
        stamps = self.own_stamps()
        if self.template_file:
            stamps.append(stamp_of(self.template_file))
        if self.adapter_folder:
            stamps += self.adapter_folder.own_stamps()
        return stamps

    def own_stamps(self) -> list[Stamp | None]:
        """Return the stamps without those of the adapter and the user's template. A missing file gives None."""
        file_names = (*_SMALL_FILES, TEKKEN_FILE, *self.weight_names())
        return [stamp_of(self.folder / name) for name in file_names]

    def chat_template(self) -> Any:
        """Return the chat template that applies, as it is stored: a string, a list of named templates, or None.

        Precedence: `template_file`, then the adapter's template, then the model's own.
        """
        try:
            if self.template_file:
                return self.template_file.read_text(encoding="utf-8")
            adapter_template = self.adapter_folder.chat_template() if self.adapter_folder else None
            return adapter_template or self.own_template()
        except (OSError, UnicodeDecodeError) as error:
            raise self.refusal(f"cannot read {self.template_file or TEMPLATE_FILE}: {one_line(error)}") from error

    def own_template(self) -> Any:
        """Return the chat template that came with the model, or None."""
        path = self.path_of(TEMPLATE_FILE)
        if path:
            return path.read_text(encoding="utf-8")
        for file_name in ("tokenizer_config.json", _PROCESSOR_TEMPLATE):
            template = self.read_json(file_name).get("chat_template")
            if template is not None:
                return template
        return None

    def vocab_size(self) -> int | None:
        """Return the number of tokens that the model has logits for, if its config states that."""
        config = self.read_json("config.json")
        text_config = config.get("text_config") or config
        return text_config.get("vocab_size")

    def eos_token_ids(self) -> list[int]:
        """Return the EOS tokens of both config files, since chat models often list their end of turn in only one."""
        token_ids: set[int] = set()
        for file_name in ("config.json", "generation_config.json"):
            token_ids.update(self._eos_token_ids_in(file_name))
        return sorted(token_ids)

    def _eos_token_ids_in(self, file_name: str) -> list[int]:
        config = self.read_json(file_name)
        text_config = config.get("text_config") or {}
        value = config.get("eos_token_id", text_config.get("eos_token_id"))
        if value is None:
            return []
        token_ids = value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in token_ids):
            raise self.refusal(f"eos_token_id in {file_name} must be an integer or a list of integers")
        return token_ids


def find_checkpoint(name: str, revision: str | None, with_weights: bool = True) -> Checkpoint:
    """Return the language model in the folder `name`, or download it. Raise Refusal if it is not supported."""
    return as_language_model(locate_checkpoint(name, revision), with_weights)


def locate_checkpoint(name: str, revision: str | None) -> Checkpoint:
    """Return the model in the folder `name`, or download from the hub the small files that say what it is."""
    path = Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise Refusal(f"--revision is for models on the hub, and {name} is a folder")
        return Checkpoint(name, path.resolve())
    if not is_hub_name(name) or name.endswith((".pt", ".pth")):
        raise Refusal(f"the model {name} does not exist")
    return _download_small_files(name, revision)


def as_language_model(checkpoint: Checkpoint, with_weights: bool = True) -> Checkpoint:
    """Return the checkpoint with its weights, or raise Refusal if it is not a causal language model."""
    _check_supported(checkpoint)  # Fail early, before gigabytes of weights are downloaded or hashed.
    if with_weights:
        download_weights(checkpoint)
    return checkpoint


def download_weights(checkpoint: Checkpoint) -> None:
    """Download the weights of a model on the hub, unless they are there."""
    weight_names = checkpoint.weight_names()
    are_all_there = all((checkpoint.folder / file_name).exists() for file_name in weight_names)
    if checkpoint.commit is not None and not are_all_there:
        download(checkpoint.name, checkpoint.commit, weight_names)


def is_hub_name(name: str) -> bool:
    """Return whether a name has the form of a repository on the hub: NAME or OWNER/NAME."""
    return not name.startswith(PATH_PREFIXES) and name.count("/") <= 1


def download(name: str, revision: str | None, files: list[str], is_offline: bool = False) -> Checkpoint:
    """Download `files` from a hub repository, all at the same commit, skipping any that it does not have.

    With `is_offline`, only this machine's cache of the hub is searched.
    """
    from huggingface_hub import hf_hub_download, snapshot_download  # Slow to import, and only for the hub.
    from huggingface_hub.errors import EntryNotFoundError

    try:
        # A mirror's API can report a commit whose files it does not have. So download the first file on its own, and
        # use the commit that it really came from.
        commit = revision
        with suppress(EntryNotFoundError):
            first_file = Path(hf_hub_download(name, files[0], revision=revision, local_files_only=is_offline))
            num_subfolders = files[0].count("/")
            commit = first_file.parents[num_subfolders].name  # The path is .../snapshots/<commit>/<file>.
        folder = Path(snapshot_download(name, revision=commit, allow_patterns=files, local_files_only=is_offline))
    except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
        at_revision = f" at revision {revision}" if revision else ""
        raise Refusal(
            f"model {name} is not a folder, and could not be fetched from the hub{at_revision}: {one_line(error)}"
        ) from error
    return Checkpoint(name, folder, commit=folder.name)


def _download_small_files(name: str, revision: str | None) -> Checkpoint:
    """Fetch everything but the weights."""
    try:
        checkpoint = download(name, revision, [*_SMALL_FILES, _MODELOPT_FILE])
    except Refusal:
        # A cache that another program filled may lack the spare files, and a node with no network cannot fetch them.
        needed_files = [file_name for file_name in _SMALL_FILES if file_name not in SPARE_VOCABULARY_FILES]
        checkpoint = download(name, revision, needed_files)
        if not checkpoint.path_of("tokenizer.json"):
            raise
    if not checkpoint.has_vocabulary:  # Fall back on Mistral's format. It is saved into the same snapshot folder.
        download(name, checkpoint.commit, ["config.json", TEKKEN_FILE])
    return checkpoint


def _check_supported(checkpoint: Checkpoint) -> None:
    """Raise Refusal unless the folder holds a causal language model with a tokenizer."""
    if (checkpoint.folder / "adapter_config.json").exists():
        raise checkpoint.refusal(
            "it holds an adapter (adapter_config.json); give its base model as --model, and this as --adapter"
        )
    config = checkpoint.read_json("config.json")
    if not config:
        raise checkpoint.refusal("config.json is missing")

    architectures = config.get("architectures") or []
    are_all_causal = all(str(name).endswith(_CAUSAL_ARCHITECTURE_SUFFIXES) for name in architectures)
    if config.get("is_encoder_decoder") or not are_all_causal:
        raise checkpoint.refusal(
            f"config.json sets architectures to {architectures}: not a causal language model, a classifier, or an "
            f"embedding model with a {MODULES_FILE}"
        )
    if not (checkpoint.has_vocabulary or checkpoint.has_only_tekken):
        raise checkpoint.refusal("it has no tokenizer (tokenizer.json is missing)")
