"""Finds a GGUF file, and reads its header. No torch."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from batchrun.checkpoints.checkpoint import TOKENIZER_FILES, Checkpoint, download
from batchrun.core.errors import Refusal, one_line
from batchrun.core.stamps import Stamp, stamp_of

SUFFIX = ".gguf"
ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3moe")


class Entry(NamedTuple):
    """Where a tensor lies."""

    kind: str
    shape: tuple[int, ...]
    offset: int
    size: int


@dataclass(frozen=True, kw_only=True)
class GgufCheckpoint(Checkpoint):
    """`folder` is that of a tokenizer which takes the place of the file's own, if `has_other_tokenizer`."""

    file: Path
    has_other_tokenizer: bool = False
    metadata: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    entries: dict[str, Entry] = field(default_factory=dict, compare=False, repr=False)

    def path_of(self, file_name: str) -> Path | None:
        return super().path_of(file_name) if self.has_other_tokenizer and file_name in TOKENIZER_FILES else None

    def weight_files(self) -> list[Path]:
        return [self.file]

    def own_stamps(self) -> list[Stamp | None]:
        return [stamp_of(path) for path in (self.file, *map(self.path_of, TOKENIZER_FILES)) if path]

    def own_template(self) -> Any:
        return super().own_template() or self.metadata.get("tokenizer.chat_template")

    def vocab_size(self) -> int | None:
        embeddings = self.entries.get("token_embd.weight")
        return embeddings.shape[0] if embeddings else None

    def eos_token_ids(self) -> list[int]:
        keys = (f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom"))
        return sorted({self.metadata[key] for key in keys if key in self.metadata})


def find_gguf(name: str, revision: str | None, tokenizer: str | None) -> GgufCheckpoint:
    """`name` is a path, or else OWNER/REPOSITORY/FILE on the hub."""
    file, commit, parts = Path(name).expanduser().absolute(), None, name.split("/", 2)
    if not file.is_file() and len(parts) == 3 and not name.startswith((".", "/", "~")):
        fetched = download("/".join(parts[:2]), revision, parts[2:])
        file, commit = fetched.folder / parts[2], fetched.commit
    elif revision is not None:
        raise Refusal(f"--revision is for models on the hub, and {name} is a file")
    if not file.is_file():
        raise Refusal(f"the model {name} does not exist")
    found = _with_header(GgufCheckpoint(name, file.parent, commit, file=file))
    if (kind := found.metadata.get("general.architecture")) not in ARCHITECTURES:
        raise found.refusal(f"GGUF's architecture {kind} is not supported, only {', '.join(ARCHITECTURES)}")
    if found.metadata.get("split.count", 1) > 1:
        raise found.refusal("it is one part of several; join them with llama-gguf-split --merge")
    if tokenizer is None:
        return found
    folder = Path(tokenizer).expanduser().absolute()
    folder = folder if folder.exists() else download(tokenizer, None, list(TOKENIZER_FILES)).folder
    if not (folder / "tokenizer.json").is_file():
        raise Refusal(f"--tokenizer {tokenizer} is no folder with a tokenizer.json")
    return replace(found, folder=folder, has_other_tokenizer=True)


def _with_header(found: GgufCheckpoint) -> GgufCheckpoint:
    from gguf import GGUFReader

    try:
        reader = GGUFReader(found.file)
        if reader.byte_order != "I":
            raise ValueError("its byte order is not this machine's")
        metadata = {name: stored.contents() for name, stored in reader.fields.items()}
        entries = {
            x.name: Entry(x.tensor_type.name, tuple(x.shape[::-1].tolist()), int(x.data_offset), int(x.n_bytes))
            for x in reader.tensors
        }
    except Exception as error:  # A damaged header can raise anything.
        raise found.refusal(f"it is not a whole GGUF file ({one_line(error)})") from error
    return replace(found, metadata=metadata, entries=entries)
