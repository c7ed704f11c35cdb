"""Finds the files of a job's model and draft model, and checks the files for KV pruning and speculation traces."""

import os
from collections.abc import Iterable
from pathlib import Path

from batchrun.checkpoints import gguf_file
from batchrun.checkpoints.checkpoint import Checkpoint, as_language_model, download, locate_checkpoint
from batchrun.checkpoints.digests import model_digest
from batchrun.checkpoints.encoder import EncoderCheckpoint, as_encoder, find_embedding_model
from batchrun.checkpoints.head_file import ProbeFile
from batchrun.checkpoints.single_file import find_file
from batchrun.core.errors import Refusal
from batchrun.core.kinds import ENCODER_KINDS, model_mismatch
from batchrun.core.settings.option import OPTIONS
from batchrun.core.settings.table import EngineOptions, FileOptions
from batchrun.io.folder import OutputFolder
from batchrun.manifests.catalogue import Catalogue
from batchrun.runtime.load_config import LoadConfig

_TRACE_START = b'{"drafts"'  # Every file that --speculation-trace writes begins with these bytes.
_DRAFT_HEAD_FILES = ["config.json", "model.safetensors", "pytorch_model.bin", "medusa_lm_head.*"]


def find_model(name: str, revision: str | None, options: FileOptions, with_weights: bool = True) -> Checkpoint:
    """Return the checkpoint for a name: a GGUF file, a file written by torch.save, a folder or a hub model."""
    is_gguf = name.lower().endswith(gguf_file.SUFFIX) and not os.path.isdir(name)
    if not is_gguf and os.path.isfile(os.path.expanduser(name)):
        return find_file(name, revision, options)

    # `options` apply only to torch.save files, except that a GGUF file also accepts --tokenizer.
    for option, value in vars(options).items():
        is_supported = is_gguf and option == "tokenizer"
        if value is not None and not is_supported:
            raise Refusal(f"{OPTIONS[option].flag} is for a single-file model of torch.save, and {name} is not one")
    if is_gguf:
        return gguf_file.find_gguf(name, revision, options.tokenizer)
    checkpoint = locate_checkpoint(name, revision)
    return as_encoder(checkpoint, with_weights) or as_language_model(checkpoint, with_weights)


def find_encoders_of(probes: Iterable[ProbeFile], model: Checkpoint) -> dict[str, EncoderCheckpoint]:
    """Return the embedding models that the probes read, by their digests. The job's own `model` may be one of them."""
    encoders = {}
    for probe in probes:
        if probe.encoder is None or probe.encoder.digest in encoders:
            continue
        if isinstance(model, EncoderCheckpoint):
            encoder = model
        else:
            encoder = find_embedding_model(probe.encoder.name, probe.encoder.commit)
        if model_digest(encoder) != probe.encoder.digest:
            raise Refusal(
                f"the head {probe.path} was fitted on the embeddings of {probe.encoder.name} as it was then, and "
                f"{encoder.name} differs from that. Run `batchrun tune` again, or remove 'head' from the task"
            )
        encoders[probe.encoder.digest] = encoder
    return encoders


def refuse_other_kind_of_model(questions: Catalogue, load_config: LoadConfig) -> None:
    """Refuse a job that asks a language model for an embedding, or an encoder for what it cannot give."""
    for question_id, forms in questions.forms():
        for form in forms:
            brings_own_encoder = form.encoder_kind and form.kind not in ENCODER_KINDS  # A linear probe names it.
            if form.encoder_kind != load_config.encoder_kind and not brings_own_encoder:
                subject = "a request" if question_id is None else f"the question '{question_id}'"
                problem = model_mismatch(form.encoder_kind, load_config.encoder_kind)
                raise Refusal(f"{load_config.checkpoint.name} cannot answer {subject}: {problem}")


def find_draft(options: EngineOptions) -> Checkpoint | None:
    """Return the draft model or the draft heads that --draft names, or None without that flag."""
    name = options.draft
    if name is None:
        return None
    if options.speculate in ("ngram", "none"):
        raise Refusal(f"--speculate {options.speculate} takes no --draft")
    if options.speculate == "draft":
        return find_model(name, revision=None, options=FileOptions())

    # The other methods of speculation use draft heads rather than a whole model.
    if os.path.exists(name):
        return Checkpoint(name, Path(name).absolute())
    is_hub_name = not name.startswith((".", "/")) and name.count("/") == 1
    if not is_hub_name:
        raise Refusal(f"--draft {name} does not exist")
    return download(name, revision=None, files=_DRAFT_HEAD_FILES)


def check_engine_options(options: EngineOptions, folder: OutputFolder | None) -> None:
    """Refuse settings of KV cache pruning that cannot work, and a speculation trace that would damage a file."""
    if options.kv_stats and not options.kv_stats.is_file():
        raise Refusal(f"--kv-stats {options.kv_stats} is not a file; `batchrun kv-stats` makes one")
    budget, window = options.pruning
    if window > budget:
        raise Refusal("--kv-window cannot be more than --kv-budget")
    if options.speculation_trace:
        _check_trace_file(options.speculation_trace, folder)


def _check_trace_file(trace: Path, folder: OutputFolder | None) -> None:
    if trace.is_file():
        with trace.open("rb") as file:
            first_bytes = file.read(len(_TRACE_START))
        if not _TRACE_START.startswith(first_bytes):  # Compared in this direction so that an empty file passes.
            raise Refusal(f"--speculation-trace would append to {trace}, which is no trace; name another file")
    is_in_output_folder = folder is not None and trace.resolve().parent == folder.path.resolve()
    if is_in_output_folder and not trace.name.startswith("_"):  # Arrow's dataset readers skip names like "_trace".
        raise Refusal(f"{trace} is inside the results, where readers would take it for a part; name another folder")
