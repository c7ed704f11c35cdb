"""Works out a run's model identity, and keeps it the same across the runs and shards of one output.

The identity of a stored row has two parts, each a dict of `Facts`:

- Its *model identity* is what decides the answer: the weights, tokenizer, adapter, prompt format, precision and so on.
  Rows that differ in it are mixed only with `--on-mismatch keep`.
- Its *numerics* change only the rounding: library versions, kernels and devices. Rows that differ in them mix freely.

A row stores only the hash of its identity, called its fingerprint.

The model identity of the latest run is "pinned": saved in a small JSON file in the output folder, so that shards which
have no rows yet can agree on it. The model's commit on the hub is pinned in the same way.
"""

from dataclasses import replace
from datetime import date

import numpy as np

from batchrun.checkpoints.adapter_files import find_adapter
from batchrun.checkpoints.checkpoint import DEPTH_FILE, Checkpoint
from batchrun.checkpoints.digests import checkpoint_digests, file_digest, ignoring_vocabulary_files_added_later
from batchrun.core.errors import JobError, Refusal
from batchrun.core.requests import content_hash
from batchrun.core.stamps import Stamp, stamp_of
from batchrun.io.folder import OutputFolder
from batchrun.io.identity import Facts, differences
from batchrun.io.stored import StoredIndex
from batchrun.jobs import records
from batchrun.jobs.job import Job
from batchrun.jobs.plan import MODEL_IDENTITY_PIN, accepted_fingerprints, identity_changes
from batchrun.jobs.resume.adapter_defaults import apply_adapter_defaults
from batchrun.jobs.resume.model_files import check_engine_options, find_draft, find_encoders_of, find_model
from batchrun.runtime.engines import spec_of
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.prompt_format import read_prompt_format

_IGNORED_BY_PROBES = ("precision", "date", "kv_stats", "kv_pruning")


def load_config_for(job: Job, folder: OutputFolder | None, with_weights: bool = True) -> LoadConfig:
    """Return what a worker must load for this job, or refuse a job that its engine cannot run.

    The precision and the date that a chat template shows are left unset, since they may be taken from stored rows.
    `with_weights` is False for callers that only render prompts.
    """
    prompt_format = read_prompt_format(job.prompt_format)
    adapter = find_adapter(job.adapter) if job.adapter else None
    check_engine_options(job.engine, folder)
    checkpoint = _find_checkpoint(job, folder, with_weights)

    probes = tuple(job.attachments.heads.values())
    placement = None
    if adapter:
        checkpoint, placement = apply_adapter_defaults(job, folder, checkpoint, adapter, probes)
    load_config = LoadConfig(
        checkpoint,
        options=job.engine,
        draft=find_draft(job.engine) if with_weights else None,
        prompt_format=prompt_format,
        adapter=adapter,
        placement=placement,
        tap_layers=tuple(job.defaults.get("tap_layers", ())),
        finds_evidence=bool(job.defaults.get("evidence")),
        keeps_first_pass=bool(job.defaults.get("pass1_logits")),
        heads=probes,
        probe_depths=tuple(sorted({probe.depth for probe in probes if probe.depth})),
        encoders=find_encoders_of(probes, checkpoint) if with_weights else {},
    )
    spec_of(job.engine).refuse_job(load_config, job.precision, job.defaults, requires_installed=with_weights)
    return load_config


def _find_checkpoint(job: Job, folder: OutputFolder | None, with_weights: bool) -> Checkpoint:
    """Return the job's model, using the same hub commit and tokenizer files as the output's earlier runs."""
    pinned_commit = folder.pinned_commit(job.hub_name, job.revision) if folder else None
    checkpoint = find_model(job.model, pinned_commit or job.revision, job.file_options, with_weights)
    template_file = job.chat_template.absolute() if job.chat_template else None
    checkpoint = replace(checkpoint, template_file=template_file)

    pinned_identity = folder.pinned(MODEL_IDENTITY_PIN) if folder else None
    if pinned_identity:
        # Unused vocabulary files that were downloaded after the first run must not change the tokenizer's digest.
        checkpoint = ignoring_vocabulary_files_added_later(checkpoint, pinned_identity.get("tokenizer"))

    effort = job.defaults.get("effort", "high")
    if effort != "high" and not checkpoint.path_of(DEPTH_FILE):
        raise checkpoint.refusal(f"--effort {effort} needs a trained early exit, and it has no {DEPTH_FILE}")
    return checkpoint


def initial_model_identity(load_config: LoadConfig, precision: str | None) -> Facts:
    """Return the model identity from the job alone. The output may later supply an automatic precision and the date.

    Raise Refusal if one of the task's linear probes (`load_config.heads`) was fitted on another model.
    """
    facts = _file_digests(load_config)
    facts["prompt_format"] = load_config.prompt_format.digest
    facts["placement"] = load_config.placement
    facts |= spec_of(load_config.options).identity_facts(load_config.options)
    for probe in load_config.heads:
        changes = differences(probe.model, facts_for_probes(facts))
        if changes and probe.depth:  # A probe that reads only an embedding does not depend on the language model.
            raise Refusal(
                f"the head {probe.path} was fitted on a model that differs from this one in: {', '.join(changes)}. "
                "Run `batchrun tune` again, or remove 'head' from the task"
            )

    facts["precision"] = precision or load_config.checkpoint.default_precision
    template_shows_date = "strftime_now" in str(load_config.checkpoint.chat_template())
    if template_shows_date:
        facts["date"] = date.today().isoformat()
    return facts


def facts_for_probes(facts: Facts) -> Facts:
    """Return the part of a model identity that a linear probe depends on.

    The precision is among the facts left out, since rounding changes the hidden states too little to affect a probe.
    """
    return {name: value for name, value in facts.items() if name not in _IGNORED_BY_PROBES}


def digest_for_probes(facts: Facts) -> str:
    """Return a digest of `facts_for_probes`, in which a fact that is None counts as absent."""
    return content_hash({name: value for name, value in facts_for_probes(facts).items() if value is not None})


def _file_digests(load_config: LoadConfig) -> Facts:
    """Return the part of the model identity that comes from hashing files."""
    adapter_digest = load_config.adapter.digest() if load_config.adapter else None
    facts = checkpoint_digests(load_config.checkpoint) | {"adapter": adapter_digest}
    options = load_config.options
    if options.kv_stats:
        budget, window = options.pruning
        facts["kv_stats"] = file_digest(options.kv_stats)
        facts["kv_pruning"] = f"budget {budget}, window {window}"
    return facts


class ModelIdentity:
    """The model identity of one run, held in `facts`, and its comparison with the output's.

    A job may leave two facts unspecified: the precision, if it is "auto", and the date that a chat template shows.
    These are inherited from the output, so that a job can resume on different hardware or on a later day.
    """

    def __init__(self, job: Job, folder: OutputFolder, stored: StoredIndex) -> None:
        """Find and hash the model's files. `stored` holds the rows of this run's shard."""
        self._job = job
        self._folder = folder
        self._load_config = load_config_for(job, folder)
        self.checkpoint = self._load_config.checkpoint
        self._stamps = self._file_stamps()
        self.facts = initial_model_identity(self._load_config, job.fixed_precision)

        self._inheritable_facts: list[str] = []
        if job.precision == "auto":
            self._inheritable_facts.append("precision")
        if "date" in self.facts:
            self._inheritable_facts.append("date")

        newest = folder.identities().get(stored.newest or "")
        self.previous = replace(newest, student=None) if newest else None  # The model's identity in the newest row.
        self._inherit_facts(self.previous.model if self.previous else folder.pinned(MODEL_IDENTITY_PIN))

    @property
    def load_config(self) -> LoadConfig:
        """What a worker must load, with the current precision and date. fp32 stands in until a precision is chosen."""
        return replace(self._load_config, precision=self.facts["precision"] or "fp32", date=self.facts.get("date"))

    def settle_precision(self, native_precision: str) -> None:
        """Choose a precision, given the devices' fastest, unless the job or its output has one."""
        self.facts["precision"] = self.facts["precision"] or self.checkpoint.precision_on(native_precision)

    def current_facts(self) -> Facts:
        """Return the facts, with any precision that the output has gained since this run began."""
        if self.facts["precision"] is None:
            # The output was empty when this run began, and the run has loaded no model. Another shard may have
            # pinned a precision since then.
            self._inherit_facts(self._folder.pinned(MODEL_IDENTITY_PIN))
        return self.facts

    def accepted(self, stored: StoredIndex) -> np.ndarray:
        """Return, for each of `stored.fingerprints`, whether its rows are of a model that this run accepts."""
        return accepted_fingerprints(stored, self._folder.identities(), self.current_facts(), self._job.on_mismatch)

    def refuse_others(self, keys: np.ndarray, stored: StoredIndex) -> None:
        """Refuse to add to an output that another model wrote. `keys` identify the manifest's requests."""
        is_accepted = self.accepted(stored)
        if self._job.on_mismatch == "refuse" and not is_accepted.all():
            self._refuse_stored_rows(keys, stored, is_accepted)
        pinned = self._folder.pinned(MODEL_IDENTITY_PIN)
        if pinned:
            self._refuse_other_shards(pinned)

    def claim(self) -> bool:
        """Pin this model identity in the output.

        Return False if a shard that started at the same time pinned a different precision or date. The caller then
        loads the model again.
        """
        pinned = self._folder.pin(MODEL_IDENTITY_PIN, self.facts)
        if self.previous is None and self._inherit_facts(pinned):
            return False
        if differences(pinned, self.facts):
            self._refuse_other_shards(pinned)
            self._folder.pin(MODEL_IDENTITY_PIN, self.facts, replace=True)
        if self.checkpoint.commit:
            self._folder.pin_commit(self._job.hub_name, self._job.revision, self.checkpoint.commit)
        return True

    def pin_if_lost(self) -> None:
        """Pin the model identity again if the output's pin has been deleted."""
        if self.facts["precision"] and self._folder.pinned(MODEL_IDENTITY_PIN) is None:
            self.claim()

    def check_files_unchanged(self) -> None:
        """Fail if the model's files have changed since they were hashed.

        Call it once a worker has loaded them, since its rows will be labelled with the hashes taken earlier.
        """
        stamps = self._file_stamps()
        if stamps == self._stamps:
            return
        # The sizes or timestamps differ, so hash the files again. `<=` tests that every new digest is in `facts`.
        has_same_contents = _file_digests(self._load_config).items() <= self.facts.items()
        if not has_same_contents:
            raise JobError("the files of the model or the adapter changed during the run; finished rows are stored")
        self._stamps = stamps

    def _file_stamps(self) -> list[Stamp | None]:
        stamps: list[Stamp | None] = list(self.checkpoint.stamps())
        if self._load_config.adapter:
            stamps.append(stamp_of(self._load_config.adapter.weights))
        if self._load_config.options.kv_stats:
            stamps.append(stamp_of(self._load_config.options.kv_stats))
        return stamps

    def _inherit_facts(self, other: Facts | None) -> bool:
        """Copy the inheritable facts from another model identity, and return whether any of ours changed."""
        other = other or {}
        inherited = {name: other[name] for name in self._inheritable_facts if other.get(name)}
        is_unchanged = inherited.items() <= self.facts.items()
        self.facts = self.facts | inherited
        return not is_unchanged

    def _refuse_stored_rows(self, keys: np.ndarray, stored: StoredIndex, is_accepted: np.ndarray) -> None:
        """Refuse the run if stored rows were made with another model identity."""
        places = stored.places(keys)  # For each request, its row's index in `stored.current`, or -1 without a row.
        fingerprint_numbers = stored.current["identity"]  # For each row, an index into `stored.fingerprints`.
        # If this model wrote some of the rows, ignore rows whose requests are no longer in the manifest. If it wrote
        # none, the output belongs to another model, and every row counts.
        if is_accepted[fingerprint_numbers].any():
            rows_in_manifest = places[places >= 0]
            fingerprint_numbers = fingerprint_numbers[rows_in_manifest]
        mismatched = fingerprint_numbers[~is_accepted[fingerprint_numbers]]
        if len(mismatched):
            changes_by_fingerprint = identity_changes(stored, self._folder.identities(), self.facts)
            raise self._refusal(f"{len(mismatched):,} rows", changes_by_fingerprint[mismatched[0]])

    def _refuse_other_shards(self, pinned: Facts) -> None:
        """Refuse a model other than the pinned one, if this shard has no rows of its own to compare with."""
        if self._job.on_mismatch != "refuse" or self.previous is not None:
            return
        changes = differences(pinned, self.facts)
        # A different pin does not matter if no rows are stored and no other run is about to store any.
        if changes and (self._folder.parts() or records.live_runs(self._folder)):
            raise self._refusal("rows of other shards", changes)

    def _refusal(self, rows: str, changes: list[str]) -> Refusal:
        other_model = f"Another model than {self._job.model} wrote them. " if "weights" in changes else ""
        return Refusal(
            f"{self._folder.path} holds {rows} that differ from this run in: {', '.join(changes)}. {other_model}"
            "Give another --output, or --on-mismatch keep or recompute"
        )
