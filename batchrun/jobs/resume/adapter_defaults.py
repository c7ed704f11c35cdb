"""Decides where an adapter applies, and whose tokenizer and chat template go with it.

A PEFT folder is applied to every token, with the tokenizer and the template that were saved in it. Releases up to 0.3
applied it only after the document, with those of the base model. Their outputs and linear probes keep that.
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
from batchrun.jobs.plan import PIN


def apply_adapter_defaults(
    job: Job, folder: OutputFolder | None, checkpoint: Checkpoint, adapter: AdapterFiles, heads: Sequence[ProbeFile]
) -> tuple[Checkpoint, str]:
    """Return the checkpoint, joined with the adapter's folder if that is to be used, and the adapter's placement.

    The placement is "full" for every token, or "question" for those after the document. `heads` are the task's probes.
    """
    is_peft_folder = adapter.peft_scaling is not None
    if not is_peft_folder:
        return checkpoint, job.placement or "question"

    with_adapter_folder = replace(checkpoint, adapter_folder=Checkpoint(str(job.adapter), adapter.weights.parent))
    if heads:
        identities = [probe.model for probe in heads]
    elif folder is not None and job.output_age.has_earlier_defaults:
        identities = _recorded_identities(folder)
        if not identities:  # The output has lost its records, so only the earlier defaults can match its rows.
            return checkpoint, job.placement or "question"
    else:
        identities = []

    # If this adapter has been used before, it is used in the same way again.
    for identity in identities:
        recorded_placement = identity.get("placement")
        placement = job.placement or recorded_placement
        if placement and placement == recorded_placement and identity.get("adapter") == adapter.digest():
            if _used_base_tokenizer(identity, checkpoint):
                return checkpoint, placement
            return with_adapter_folder, placement
    _refuse_default_model_of_another_base(job, adapter)
    return with_adapter_folder, job.placement or "full"


def _refuse_default_model_of_another_base(job: Job, adapter: AdapterFiles) -> None:
    """Refuse an adapter that was trained on another model than the default, if nobody chose the model.

    An adapter fits any model of its base's shape, and answers wrongly on all but that one.
    """
    is_in_task = job.task_content is not None and "model" in job.task_content.settings
    is_model_chosen = job.model != DEFAULT_MODEL or "model" in job.given or is_in_task
    if is_model_chosen or not adapter.base_model:
        return
    _, _, default_name = DEFAULT_MODEL.partition("/")
    if default_name.lower() not in str(adapter.base_model).lower():
        raise adapter.refusal(f"it was trained on {adapter.base_model}, not on the default model; give --model")


def _recorded_identities(folder: OutputFolder) -> list[Facts]:
    """Return the model identity that the output has pinned, or else those of its rows."""
    pinned = folder.pinned(PIN)
    if pinned:
        return [pinned]
    return [identity.model for identity in folder.identities().values()]


def _used_base_tokenizer(identity: Facts, checkpoint: Checkpoint) -> bool:
    """Return whether a model identity was recorded with the base model's own tokenizer and chat template."""
    has_base_template = identity.get("chat_template") == content_hash(checkpoint.chat_template())
    return has_base_template and identity.get("adapter_tokenizer") is None
