"""Finds a model stored as a single `torch.save` file, and its tokenizer. It does not import torch.

Two model families use this format, and neither stores its tokenizer in the file:

- LULUV2 runs on our own decoder. It may run its layers twice, and the extra parameters for that "second pass" are
  either in the same file or in another (--pass2).
- Quazimoto runs only through its author's code (--model-code). Its files are recognised by the key "family_config".
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from batchrun.checkpoints.checkpoint import TOKENIZER_FILES, Checkpoint, download, is_hub_name
from batchrun.checkpoints.outline import outline, second_passes
from batchrun.core.errors import Refusal
from batchrun.core.settings.table import FileOptions
from batchrun.core.stamps import Stamp, stamp_of

_TOKENIZER = "tokenizer.json"


@dataclass(frozen=True, kw_only=True)
class FileCheckpoint(Checkpoint):
    """A model stored in `file`. The inherited `folder` is where its tokenizer is."""

    file: Path
    options: FileOptions
    passes: int = 1  # The number of passes to run through the layers: 1 or 2.
    tokenizer_name: str = _TOKENIZER  # The name of the file in `folder` that serves as tokenizer.json.
    missing_tokenizer_reason: str | None = None  # The reason why no tokenizer was found, or None if there is one.
    # The dict saved in the file, with each tensor replaced by its shape.
    content: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def path_of(self, file_name: str) -> Path | None:
        """Return the path of one of the tokenizer's files, or None. Other files in the folder are ignored."""
        if self.missing_tokenizer_reason or file_name not in TOKENIZER_FILES:
            return None
        return super().path_of(self.tokenizer_name if file_name == _TOKENIZER else file_name)

    def weight_files(self) -> list[Path]:
        if self.options.pass2:
            return [self.file, self.options.pass2]
        return [self.file]

    def own_stamps(self) -> list[Stamp | None]:
        tokenizer_paths = [self.path_of(name) for name in TOKENIZER_FILES]
        paths = [*tokenizer_paths, *self.weight_files(), self.options.model_code]
        return [stamp_of(path) for path in paths if path]


def find_file(name: str, revision: str | None, options: FileOptions) -> FileCheckpoint:
    """Return the single-file model at the path `name`, or raise Refusal. `revision` applies to a hub tokenizer."""
    file = Path(name).expanduser().absolute()
    checkpoint = FileCheckpoint(name, file.parent, file=file, options=options)
    checkpoint = replace(checkpoint, content=_read_outline(checkpoint))
    _check_options(checkpoint)
    checkpoint = replace(checkpoint, passes=_number_of_passes(checkpoint))
    return _with_tokenizer(checkpoint, revision)


def _read_outline(checkpoint: FileCheckpoint) -> dict[str, Any]:
    """Return the file's contents with tensors replaced by shapes. Raise Refusal unless it holds a model."""
    if checkpoint.file.suffix in (".safetensors", ".json"):
        raise checkpoint.refusal(
            "give the folder that holds config.json and the weights, a GGUF file, or one file of torch.save"
        )
    try:
        content = outline(checkpoint.file)
    except ValueError as error:
        raise checkpoint.refusal(str(error)) from error
    if not isinstance(content.get("model"), dict):
        raise checkpoint.refusal("it has no tensors under the key 'model'")
    return content


def _check_options(checkpoint: FileCheckpoint) -> None:
    """Refuse options that name missing files, or that do not suit this kind of model."""
    options = checkpoint.options
    for flag, path in (("--pass2", options.pass2), ("--model-code", options.model_code)):
        if path and not path.is_file():
            raise Refusal(f"{flag} {path} is not a file")

    if options.model_code:
        if not isinstance(checkpoint.content.get("family_config"), dict):
            raise checkpoint.refusal(
                "it has no family_config, so it is no Quazimoto checkpoint; leave out --model-code"
            )
        if options.pass2 or options.passes == 2:
            raise checkpoint.refusal("only LULUV2 models have a second pass")
    elif "family_config" in checkpoint.content:
        raise checkpoint.refusal(
            "it runs only through its owner's code; if you trust that, name it with --model-code FILE"
        )


def _number_of_passes(checkpoint: FileCheckpoint) -> int:
    """Return the value of --passes. The default is 2 if there are parameters for a second pass, and otherwise 1."""
    options = checkpoint.options
    if options.pass2:
        has_second_pass = True
    elif options.model_code:
        has_second_pass = False
    else:
        has_second_pass = next(second_passes(checkpoint.content), None) is not None

    if options.passes == 2 and not has_second_pass:
        raise checkpoint.refusal("it has no parameters for a second pass; give them with --pass2 FILE")
    if options.passes == 1 and options.pass2:
        raise Refusal("--pass2 would have no effect with --passes 1; give only one of them")
    if options.passes:
        return options.passes
    return 2 if has_second_pass else 1


def _with_tokenizer(checkpoint: FileCheckpoint, revision: str | None) -> FileCheckpoint:
    """Return the checkpoint with its tokenizer's folder, or with the reason why it has none.

    Only a tokenizer given with --tokenizer is ever downloaded. One named inside the file is looked up locally: beside
    the file, in the working directory, and then in the hub's cache.
    """
    if checkpoint.options.tokenizer:
        return _with_chosen_tokenizer(checkpoint, checkpoint.options.tokenizer, revision)

    name = _stored_tokenizer_name(checkpoint.content)
    if name is not None:
        folders = [checkpoint.file.parent / name, Path(name).expanduser().absolute()]
    elif checkpoint.options.model_code:  # A Quazimoto model's tokenizer is expected beside the file.
        name = "."
        folders = [checkpoint.file.parent]
    else:
        return replace(checkpoint, missing_tokenizer_reason="the checkpoint names no tokenizer")

    for folder in folders:
        if (folder / _TOKENIZER).is_file():
            return replace(checkpoint, folder=folder)
    try:
        snapshot = _tokenizer_from_hub(name, revision, is_offline=True)
    except Refusal:
        snapshot = None
    if snapshot:
        return replace(checkpoint, folder=snapshot.folder, commit=snapshot.commit)
    return replace(checkpoint, missing_tokenizer_reason=f"the checkpoint's tokenizer {name} is not on this machine")


def _with_chosen_tokenizer(checkpoint: FileCheckpoint, name: str, revision: str | None) -> FileCheckpoint:
    """Resolve --tokenizer as a path from the working directory, then from the model's folder, then as a hub name."""
    for path in (Path(name).expanduser().absolute(), checkpoint.file.parent / name):
        if path.is_file():
            return replace(checkpoint, folder=path.parent, tokenizer_name=path.name)
        if (path / _TOKENIZER).is_file():
            return replace(checkpoint, folder=path)
    snapshot = _tokenizer_from_hub(name, revision, is_offline=False)
    if snapshot is None:
        raise Refusal(f"--tokenizer {name} has no {_TOKENIZER}")
    return replace(checkpoint, folder=snapshot.folder, commit=snapshot.commit)


def _stored_tokenizer_name(content: dict[str, Any]) -> str | None:
    """Return the tokenizer's folder or hub name, as the training run recorded it in the file."""
    training_arguments = content["args"] if isinstance(content.get("args"), dict) else {}
    name = content.get("tokenizer_dir") or content.get("model_id") or training_arguments.get("model_id")
    return str(name) if name else None


def _tokenizer_from_hub(name: str, revision: str | None, is_offline: bool) -> Checkpoint | None:
    """Return a repository's tokenizer files. Return None if the name is a path, or there is no tokenizer.json."""
    if not is_hub_name(name):
        return None
    snapshot = download(name, revision, list(TOKENIZER_FILES), is_offline=is_offline)
    return snapshot if snapshot.path_of(_TOKENIZER) else None
