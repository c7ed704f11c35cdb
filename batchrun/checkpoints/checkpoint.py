"""Finds a model's files, in a folder or on the Hugging Face hub. No torch."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchrun.core.errors import Refusal, one_line
from batchrun.core.stamps import Stamp, stamp_of

DEPTH_FILE = "depth_config.json"
IMAGE_FILES = ("preprocessor_config.json", "processor_config.json")
_CAUSAL_ARCHITECTURES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "JevForDecision")
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt")
SPARE_VOCABULARY_FILES = VOCABULARY_FILES[1:]  # They are not read where there is a tokenizer.json.
TEKKEN_FILE = "tekken.json"
TOKENIZER_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TEMPLATE_FILE = "chat_template.jinja"
TOKENIZER_FILES = ("tokenizer.json", TEMPLATE_FILE, *TOKENIZER_SETTINGS_FILES)
_PROCESSOR_TEMPLATE = "chat_template.json"
_MODELOPT_FILE = "hf_quant_config.json"  # Only vLLM reads it.
_WEIGHT_INDEX = "model.safetensors.index.json"
_SINGLE_WEIGHTS = "model.safetensors"
_SMALL_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", TEMPLATE_FILE, _WEIGHT_INDEX, DEPTH_FILE),
    _PROCESSOR_TEMPLATE,
    *IMAGE_FILES,
    *VOCABULARY_FILES,
    *TOKENIZER_SETTINGS_FILES,
)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    commit: str | None = None  # Only for a model from the hub.
    template_file: Path | None = None  # It takes the place of the model's own chat template.
    adapter_folder: "Checkpoint | None" = None  # A PEFT folder. Its tokenizer and its template replace the model's.
    unhashed_files: tuple[str, ...] = ()  # Spare vocabulary files that were not there when the output was begun.

    def refusal(self, problem: str) -> Refusal:
        return Refusal(f"model {self.name}: {problem}")

    def path_of(self, file_name: str) -> Path | None:
        """None if the model has no such file."""
        return self.folder / file_name if (self.folder / file_name).exists() else None

    def read_json(self, file_name: str) -> dict[str, Any]:
        """The file's object; an empty one if there is no such file."""
        try:
            content = json.loads(path.read_bytes()) if (path := self.path_of(file_name)) else {}
        except (OSError, ValueError) as error:
            raise self.refusal(f"cannot read {file_name}: {one_line(error)}") from error
        if not isinstance(content, dict):
            raise self.refusal(f"{file_name} does not hold a JSON object")
        return content

    @property
    def has_vocabulary(self) -> bool:
        return any(map(self.path_of, VOCABULARY_FILES))

    @property
    def has_only_tekken(self) -> bool:
        """Whether its one vocabulary is in Mistral's own format."""
        return not self.has_vocabulary and self.path_of(TEKKEN_FILE) is not None

    def weight_names(self) -> list[str]:
        if (self.folder / _SINGLE_WEIGHTS).exists():
            return [_SINGLE_WEIGHTS]
        return sorted(set(self.read_json(_WEIGHT_INDEX).get("weight_map", {}).values())) or [_SINGLE_WEIGHTS]

    def weight_files(self) -> list[Path]:
        files = [self.folder / name for name in self.weight_names()]
        for file in files:
            if not file.is_file():
                raise self.refusal(f"{file.name} is missing; batchrun reads weights in the safetensors format")
        return files

    def stamps(self) -> list[Stamp | None]:
        stamps = self.own_stamps()
        if self.template_file:
            stamps.append(stamp_of(self.template_file))
        if self.adapter_folder:
            stamps += self.adapter_folder.own_stamps()
        return stamps

    def own_stamps(self) -> list[Stamp | None]:
        return [stamp_of(self.folder / name) for name in (*_SMALL_FILES, TEKKEN_FILE, *self.weight_names())]

    def chat_template(self) -> Any:
        """As it is stored: a string, a list of named templates, or None."""
        try:
            if self.template_file:
                return self.template_file.read_text(encoding="utf-8")
            adapter_template = self.adapter_folder.chat_template() if self.adapter_folder else None
            return adapter_template or self.own_template()
        except (OSError, UnicodeDecodeError) as error:
            raise self.refusal(f"cannot read {self.template_file or TEMPLATE_FILE}: {one_line(error)}") from error

    def own_template(self) -> Any:
        if path := self.path_of(TEMPLATE_FILE):
            return path.read_text(encoding="utf-8")
        holders = map(self.read_json, ("tokenizer_config.json", _PROCESSOR_TEMPLATE))
        return next((each["chat_template"] for each in holders if each.get("chat_template") is not None), None)

    def vocab_size(self) -> int | None:
        """Return the number of tokens that the model has logits for, if its config states that."""
        config = self.read_json("config.json")
        return (config.get("text_config") or config).get("vocab_size")

    def eos_token_ids(self) -> list[int]:
        """Those of both config files: chat models often list their end-of-turn token in only one."""
        found: set[int] = set()
        for file_name in ("config.json", "generation_config.json"):
            config = self.read_json(file_name)
            value = config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))
            ids = [] if value is None else value if isinstance(value, list) else [value]
            if not all(type(token) is int for token in ids):
                raise self.refusal(f"eos_token_id in {file_name} must be an integer or a list of integers")
            found.update(ids)
        return sorted(found)


def find_checkpoint(name: str, revision: str | None, with_weights: bool = True) -> Checkpoint:
    path = Path(name).expanduser()
    if path.is_dir():
        if revision is not None:
            raise Refusal(f"--revision is for models on the hub, and {name} is a folder")
        checkpoint = Checkpoint(name, path.resolve())
    elif name.startswith((".", "/", "~")) or name.count("/") > 1 or name.endswith((".pt", ".pth")):
        raise Refusal(f"the model {name} does not exist")
    else:
        checkpoint = _download_small_files(name, revision)
    _check_supported(checkpoint)  # Before gigabytes are fetched or hashed.
    if with_weights and checkpoint.commit is not None:
        names = checkpoint.weight_names()
        if not all((checkpoint.folder / file_name).exists() for file_name in names):
            download(name, checkpoint.commit, names)
    return checkpoint


def _download_small_files(name: str, revision: str | None) -> Checkpoint:
    try:
        checkpoint = download(name, revision, [*_SMALL_FILES, _MODELOPT_FILE])
    except Refusal:
        # A cache that another program filled may lack the spare files, and a node with no network cannot fetch them.
        needed = [file_name for file_name in _SMALL_FILES if file_name not in SPARE_VOCABULARY_FILES]
        checkpoint = download(name, revision, needed)
        if not checkpoint.path_of("tokenizer.json"):
            raise
    if not checkpoint.has_vocabulary:
        download(name, checkpoint.commit, ["config.json", TEKKEN_FILE])
    return checkpoint


def download(name: str, revision: str | None, files: list[str], is_offline: bool = False) -> Checkpoint:
    """Those of `files` that exist, at the commit from which the first of them is served."""
    from huggingface_hub import hf_hub_download, snapshot_download  # Slow to import, and only for the hub.
    from huggingface_hub.errors import EntryNotFoundError

    try:
        commit = revision
        with suppress(EntryNotFoundError):  # A mirror's API can name a commit whose files it does not have.
            first = Path(hf_hub_download(name, files[0], revision=revision, local_files_only=is_offline))
            commit = first.parents[files[0].count("/")].name
        folder = Path(snapshot_download(name, revision=commit, allow_patterns=files, local_files_only=is_offline))
    except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
        at = f" at revision {revision}" if revision else ""
        raise Refusal(
            f"model {name} is not a folder, and could not be fetched from the hub{at}: {one_line(error)}"
        ) from error
    return Checkpoint(name, folder, commit=folder.name)


def _check_supported(checkpoint: Checkpoint) -> None:
    if (checkpoint.folder / "adapter_config.json").exists():
        raise checkpoint.refusal(
            "it holds an adapter (adapter_config.json); give its base model as --model, and this as --adapter"
        )
    config = checkpoint.read_json("config.json")
    if not config:
        raise checkpoint.refusal("config.json is missing")
    architectures = config.get("architectures") or []
    if config.get("is_encoder_decoder") or not all(str(name).endswith(_CAUSAL_ARCHITECTURES) for name in architectures):
        raise checkpoint.refusal(f"config.json sets architectures to {architectures}: not a causal language model")
    if not (checkpoint.has_vocabulary or checkpoint.has_only_tekken):
        raise checkpoint.refusal("it has no tokenizer (tokenizer.json is missing)")
