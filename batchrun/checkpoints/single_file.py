"""Finds a single-file model and what goes with it: its tokenizer, its second pass, or its owner's code. No torch."""

import contextlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from batchrun.checkpoints.checkpoint import TOKENIZER_FILES, Checkpoint, download
from batchrun.checkpoints.outline import outline, second_passes
from batchrun.core.errors import Refusal
from batchrun.core.settings.table import FileOptions
from batchrun.core.stamps import Stamp, stamp_of

_TOKENIZER = "tokenizer.json"


@dataclass(frozen=True, kw_only=True)
class FileCheckpoint(Checkpoint):
    """`folder` is the tokenizer's."""

    file: Path
    options: FileOptions
    passes: int = 1
    tokenizer_name: str = _TOKENIZER
    no_tokenizer: str | None = None  # Why there is none.
    content: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)  # Its outline.

    def path_of(self, file_name: str) -> Path | None:
        if self.no_tokenizer or file_name not in TOKENIZER_FILES:
            return None
        return super().path_of(self.tokenizer_name if file_name == _TOKENIZER else file_name)

    def weight_files(self) -> list[Path]:
        return [self.file, *filter(None, [self.options.pass2])]

    def own_stamps(self) -> list[Stamp | None]:
        paths = [*map(self.path_of, TOKENIZER_FILES), *self.weight_files(), self.options.model_code]
        return [stamp_of(path) for path in paths if path]


def find_file(name: str, revision: str | None, options: FileOptions) -> FileCheckpoint:
    """`revision` is that of a tokenizer on the hub."""
    file = Path(name).expanduser().absolute()
    found = FileCheckpoint(name, file.parent, file=file, options=options)
    if file.suffix in (".safetensors", ".json"):
        raise found.refusal(
            "give the folder that holds config.json and the weights, a GGUF file, or one file of torch.save"
        )
    try:
        content = outline(file)
    except ValueError as error:
        raise found.refusal(str(error)) from error
    if not isinstance(content.get("model"), dict):
        raise found.refusal("it has no tensors under the key 'model'")
    for flag, path in (("--pass2", options.pass2), ("--model-code", options.model_code)):
        if path and not path.is_file():
            raise Refusal(f"{flag} {path} is not a file")
    if options.model_code:
        if not isinstance(content.get("family_config"), dict):
            raise found.refusal("it has no family_config, so it is no Quazimoto checkpoint; leave out --model-code")
        if options.pass2 or options.passes == 2:
            raise found.refusal("only LULUV2 models have a second pass")
    elif "family_config" in content:
        raise found.refusal("it runs only through its owner's code; if you trust that, name it with --model-code FILE")
    has_second = bool(options.pass2 or (not options.model_code and any(True for _ in second_passes(content))))
    if options.passes == 2 and not has_second:
        raise found.refusal("it has no parameters for a second pass; give them with --pass2 FILE")
    if options.passes == 1 and options.pass2:
        raise Refusal("--pass2 would have no effect with --passes 1; give only one of them")
    return _with_tokenizer(replace(found, content=content, passes=options.passes or 1 + has_second), revision)


def _with_tokenizer(found: FileCheckpoint, revision: str | None) -> FileCheckpoint:
    """Only a name that the user gives is fetched. One in the file is looked for on this machine."""
    content, chosen = found.content, found.options.tokenizer
    arguments = content["args"] if isinstance(content.get("args"), dict) else {}
    stored = content.get("tokenizer_dir") or content.get("model_id") or arguments.get("model_id")
    name = chosen or (str(stored) if stored else "." if found.options.model_code else None)
    if name is None:
        return replace(found, no_tokenizer="the checkpoint names no tokenizer")
    beside, here = found.file.parent / name, Path(name).expanduser().absolute()
    for path in (here, beside) if chosen else (beside, here) if stored else (beside,):
        if path.is_file() and chosen:
            return replace(found, folder=path.parent, tokenizer_name=path.name)
        if (path / _TOKENIZER).is_file():
            return replace(found, folder=path)
    is_hub_name = name.count("/") <= 1 and not name.startswith((".", "/", "~"))
    with contextlib.nullcontext() if chosen else contextlib.suppress(Refusal):
        fetched = download(name, revision, list(TOKENIZER_FILES), is_offline=not chosen) if is_hub_name else None
        if fetched and fetched.path_of(_TOKENIZER):
            return replace(found, folder=fetched.folder, commit=fetched.commit)
    if chosen:
        raise Refusal(f"--tokenizer {name} has no {_TOKENIZER}")
    return replace(found, no_tokenizer=f"the checkpoint's tokenizer {name} is not on this machine")
