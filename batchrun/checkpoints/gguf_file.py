"""Finds a model in llama.cpp's GGUF format, and reads the file's header. It does not import torch."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from batchrun.checkpoints.checkpoint import PATH_PREFIXES, TOKENIZER_FILES, Checkpoint, download
from batchrun.core.errors import Refusal, one_line
from batchrun.core.stamps import Stamp, stamp_of

SUFFIX = ".gguf"
ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "gemma2", "gemma3", "gemma4", "phi3")

# The metadata keys for the end-of-sequence, end-of-turn and end-of-message tokens.
_EOS_KEYS = ("tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")
_NATIVE_BYTE_ORDER = "I"  # `GGUFReader.byte_order` is "I" if the file matches this machine, and "S" if swapped.


class Entry(NamedTuple):
    """A tensor's type, shape and position in the GGUF file."""

    kind: str  # Its GGML type, such as "F16" or "Q4_K".
    shape: tuple[int, ...]  # In torch's order, which is the reverse of GGUF's.
    offset: int  # In bytes, from the start of the file.
    size: int  # In bytes.


@dataclass(frozen=True, kw_only=True)
class GgufCheckpoint(Checkpoint):
    """A GGUF file, which holds the config, the tokenizer and the weights.

    If --tokenizer replaces the embedded tokenizer, `has_other_tokenizer` is set and `folder` holds the replacement.
    """

    file: Path
    has_other_tokenizer: bool = False
    metadata: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    entries: dict[str, Entry] = field(default_factory=dict, compare=False, repr=False)  # By the tensor's name.

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    def path_of(self, file_name: str) -> Path | None:
        """Return the path of a file of the replacement tokenizer, or None. Other files in the folder are ignored."""
        if self.has_other_tokenizer and file_name in TOKENIZER_FILES:
            return super().path_of(file_name)
        return None

    def weight_files(self) -> list[Path]:
        return [self.file]

    def own_stamps(self) -> list[Stamp | None]:
        tokenizer_paths = [self.path_of(name) for name in TOKENIZER_FILES]
        return [stamp_of(path) for path in (self.file, *tokenizer_paths) if path]

    def own_template(self) -> Any:
        return super().own_template() or self.metadata.get("tokenizer.chat_template")

    def vocab_size(self) -> int | None:
        embeddings = self.entries.get("token_embd.weight")
        return embeddings.shape[0] if embeddings else None

    def eos_token_ids(self) -> list[int]:
        return sorted({self.metadata[key] for key in _EOS_KEYS if key in self.metadata})


def find_gguf(name: str, revision: str | None, tokenizer: str | None) -> GgufCheckpoint:
    """Return the GGUF model at the path `name`, or else at OWNER/REPOSITORY/FILE on the hub.

    `tokenizer` names a folder or a repository whose tokenizer is to replace the file's own.
    """
    file, commit = _locate_file(name, revision)
    checkpoint = _with_header(GgufCheckpoint(name, file.parent, commit, file=file))

    architecture = checkpoint.architecture
    if architecture not in ARCHITECTURES:
        supported = ", ".join(ARCHITECTURES)
        raise checkpoint.refusal(f"GGUF's architecture {architecture} is not supported, only {supported}")
    if checkpoint.metadata.get("split.count", 1) > 1:
        raise checkpoint.refusal("it is one part of several; join them with llama-gguf-split --merge")

    if tokenizer is None:
        return checkpoint
    return replace(checkpoint, folder=_locate_tokenizer(tokenizer), has_other_tokenizer=True)


def _locate_file(name: str, revision: str | None) -> tuple[Path, str | None]:
    """Return the file's path on this machine, and its commit if it comes from the hub."""
    file = Path(name).expanduser().absolute()
    commit = None
    has_hub_form = name.count("/") >= 2 and not name.startswith(PATH_PREFIXES)  # OWNER/REPOSITORY/FILE
    if not file.is_file() and has_hub_form:
        owner, repository, file_name = name.split("/", maxsplit=2)
        snapshot = download(f"{owner}/{repository}", revision, [file_name])
        file = snapshot.folder / file_name
        commit = snapshot.commit
    elif revision is not None:
        raise Refusal(f"--revision is for models on the hub, and {name} is a file")
    if not file.is_file():
        raise Refusal(f"the model {name} does not exist")
    return file, commit


def _locate_tokenizer(name: str) -> Path:
    """Return the folder that --tokenizer names, on this machine or on the hub."""
    folder = Path(name).expanduser().absolute()
    if not folder.exists():
        folder = download(name, revision=None, files=list(TOKENIZER_FILES)).folder
    if not (folder / "tokenizer.json").is_file():
        raise Refusal(f"--tokenizer {name} is no folder with a tokenizer.json")
    return folder


def _with_header(checkpoint: GgufCheckpoint) -> GgufCheckpoint:
    """Return the checkpoint with the metadata and the tensor entries from its file."""
    from gguf import GGUFReader

    try:
        reader = GGUFReader(checkpoint.file)
        if reader.byte_order != _NATIVE_BYTE_ORDER:
            raise ValueError("its byte order is not this machine's")
        metadata = {name: stored.contents() for name, stored in reader.fields.items()}
        entries = {}
        for tensor in reader.tensors:
            entries[tensor.name] = Entry(
                kind=tensor.tensor_type.name,
                shape=tuple(tensor.shape[::-1].tolist()),
                offset=int(tensor.data_offset),
                size=int(tensor.n_bytes),
            )
    except Exception as error:  # A damaged header can raise anything.
        raise checkpoint.refusal(f"it is not a whole GGUF file ({one_line(error)})") from error
    return replace(checkpoint, metadata=metadata, entries=entries)
