"""Decides which tokens a LoRA adapter applies to, and which tokenizer and chat template go with it.

An adapter in a PEFT folder applies to every token, and uses the tokenizer and the template saved in that folder.
Releases up to 0.3 applied it only to the tokens after the document, and used the base model's tokenizer and template.
Outputs and linear probes that those releases made keep the old behaviour, so that they stay valid.

A model identity (`Facts`) is the stored description of a model: the hashes of its files, its adapter's placement, etc.
"""

from collections.abc import Sequence
from dataclasses import replace

from batchrun.checkpoints.adapter_files import AdapterFiles
from batchrun.checkpoints.checkpoint import Checkpoint
from batchrun.checkpoints.head_file import ProbeFile
from batchrun.core.requests import content_hash
from batchrun.core.settings.table import DEFAULT_MODEL
from batchrun.io.folder import OutputFolder
from batchrun.io.identity import Facts
from batchrun.jobs.job import Job
from batchrun.jobs.plan import MODEL_IDENTITY_PIN


def apply_adapter_defaults(
    job: Job, folder: OutputFolder | None, checkpoint: Checkpoint, adapter: AdapterFiles, heads: Sequence[ProbeFile]
) -> tuple[Checkpoint, str]:
    """Return the checkpoint to load and the adapter's placement.

    The checkpoint has `adapter_folder` set if the adapter's own tokenizer and template are to be used. The placement
    is "full" for every token, or "question" for the tokens after the document. `heads` are the task's linear probes.
    """
    is_peft_folder = adapter.peft_scaling is not None
    if not is_peft_folder:
        return checkpoint, job.placement or "question"

    with_adapter_folder = replace(checkpoint, adapter_folder=Checkpoint(str(job.adapter), adapter.weights.parent))
    if heads:
        identities = [probe.model for probe in heads]
    elif folder is not None and job.output_age.has_earlier_defaults:
        identities = _recorded_identities(folder)
        if not identities:  # The records are lost, but an old release began the output, so assume the old behaviour.
            return checkpoint, job.placement or "question"
    else:
        identities = []

    # If a probe or the output was made with this adapter, use the adapter in the same way again.
    for identity in identities:
        recorded_placement = identity.get("placement")
        placement = job.placement or recorded_placement
        if not placement or placement != recorded_placement:
            continue
        if identity.get("adapter") == adapter.digest():
            if _used_base_tokenizer(identity, checkpoint):
                return checkpoint, placement
            return with_adapter_folder, placement
    _check_base_model(job, adapter)
    return with_adapter_folder, job.placement or "full"


def _check_base_model(job: Job, adapter: AdapterFiles) -> None:
    """Refuse the job if the user chose no model, and the adapter was not trained on the default one.

    An adapter loads without error on any model of the right shape, but is correct only on the one it was trained on.
    """
    is_in_task = job.task_content is not None and "model" in job.task_content.settings
    is_model_chosen = job.model != DEFAULT_MODEL or "model" in job.given or is_in_task
    if is_model_chosen or not adapter.base_model:
        return
    _, _, default_name = DEFAULT_MODEL.partition("/")
    if default_name.lower() not in str(adapter.base_model).lower():
        raise adapter.refusal(f"it was trained on {adapter.base_model}, not on the default model; give --model")


def _recorded_identities(folder: OutputFolder) -> list[Facts]:
    """Return the model identity of the output's latest run or, if that is not recorded, the identities of its rows."""
    pinned = folder.pinned(MODEL_IDENTITY_PIN)
    if pinned:
        return [pinned]
    return [identity.model for identity in folder.identities().values()]


def _used_base_tokenizer(identity: Facts, checkpoint: Checkpoint) -> bool:
    """Return whether a model identity was recorded with the base model's own tokenizer and chat template."""
    has_base_template = identity.get("chat_template") == content_hash(checkpoint.chat_template())
    return has_base_template and identity.get("adapter_tokenizer") is None
