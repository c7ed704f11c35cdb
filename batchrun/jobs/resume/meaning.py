"""What a run's rows will mean, kept the same across the runs and shards of one output."""

import os
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np

from batchrun.checkpoints import gguf_file
from batchrun.checkpoints.adapter_files import find_adapter
from batchrun.checkpoints.checkpoint import DEPTH_FILE, Checkpoint, download, find_checkpoint
from batchrun.checkpoints.digests import checkpoint_digests, file_digest, without_later_spare_files
from batchrun.checkpoints.single_file import find_file
from batchrun.core.errors import JobError, Refusal
from batchrun.core.settings.option import OPTIONS
from batchrun.core.settings.table import EngineOptions, FileOptions
from batchrun.core.stamps import Stamp, stamp_of
from batchrun.io.folder import OutputFolder
from batchrun.io.identity import Facts, differences
from batchrun.io.stored import StoredIndex
from batchrun.jobs import records
from batchrun.jobs.job import Job
from batchrun.jobs.plan import PIN, accepted_fingerprints, meaning_changes
from batchrun.jobs.resume.adapter_defaults import apply_adapter_defaults
from batchrun.runtime.engines import spec_of
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.prompt_format import read_prompt_format


def load_config_for(job: Job, folder: OutputFolder | None, with_weights: bool = True) -> LoadConfig:
    """Without the precision and the date, which may depend on the output."""
    prompt_format, adapter = read_prompt_format(job.prompt_format), find_adapter(job.adapter) if job.adapter else None
    _check_engine_options(job, folder)
    pinned = folder.pinned_commit(job.hub_name, job.revision) if folder else None
    checkpoint = _find_model(job.model, pinned or job.revision, job.file_options, with_weights)
    checkpoint = replace(checkpoint, template_file=job.chat_template and job.chat_template.absolute())
    if folder and (pinned_meaning := folder.pinned(PIN)):
        checkpoint = without_later_spare_files(checkpoint, pinned_meaning.get("tokenizer"))
    if job.defaults.get("effort", "high") != "high" and not checkpoint.path_of(DEPTH_FILE):
        raise checkpoint.refusal(
            f"--effort {job.defaults['effort']} needs a trained early exit, and it has no {DEPTH_FILE}"
        )
    heads = tuple(job.attachments.heads.values())
    placement = None
    if adapter:
        checkpoint, placement = apply_adapter_defaults(job, folder, checkpoint, adapter, heads)
    load_config = LoadConfig(
        checkpoint,
        options=job.engine,
        draft=_find_draft(job.engine) if with_weights else None,
        prompt_format=prompt_format,
        adapter=adapter,
        placement=placement,
        tap_layers=tuple(job.defaults.get("tap_layers", ())),
        finds_evidence=bool(job.defaults.get("evidence")),
        keeps_first_pass=bool(job.defaults.get("pass1_logits")),
        heads=heads,
        head_depths=tuple(sorted({each.depth for each in heads})),
    )
    spec_of(job.engine).refuse_job(load_config, job.precision, job.defaults, is_to_run=with_weights)
    return load_config


def _find_model(name: str, revision: str | None, options: FileOptions, with_weights: bool = True) -> Checkpoint:
    is_gguf = name.lower().endswith(gguf_file.SUFFIX) and not os.path.isdir(name)
    if not is_gguf and os.path.isfile(os.path.expanduser(name)):
        return find_file(name, revision, options)
    for option in (x for x, value in vars(options).items() if value is not None and not (is_gguf and x == "tokenizer")):
        raise Refusal(f"{OPTIONS[option].flag} is for a single-file model of torch.save, and {name} is not one")
    if is_gguf:
        return gguf_file.find_gguf(name, revision, options.tokenizer)
    return find_checkpoint(name, revision, with_weights)


def _check_engine_options(job: Job, folder: OutputFolder | None) -> None:
    options, trace = job.engine, job.engine.speculation_trace
    if options.kv_stats and not options.kv_stats.is_file():
        raise Refusal(f"--kv-stats {options.kv_stats} is not a file; `batchrun kv-stats` makes one")
    if options.pruning[1] > options.pruning[0]:
        raise Refusal("--kv-window cannot be more than --kv-budget")
    if trace and trace.is_file():
        with trace.open("rb") as file:
            if not b'{"drafts"'.startswith(file.read(9)):
                raise Refusal(f"--speculation-trace would append to {trace}, which is no trace; name another file")
    if trace and folder and trace.resolve().parent == folder.path.resolve() and trace.name[0] != "_":
        raise Refusal(f"{trace} is inside the results, where readers would take it for a part; name another folder")


def _find_draft(options: EngineOptions) -> Checkpoint | None:
    if (name := options.draft) is None:
        return None
    if options.speculate == "ngram":
        raise Refusal("--speculate ngram takes no --draft")
    if options.speculate == "draft":
        return _find_model(name, None, FileOptions())
    if os.path.exists(name):
        return Checkpoint(name, Path(name).absolute())
    if name.startswith((".", "/")) or name.count("/") != 1:
        raise Refusal(f"--draft {name} does not exist")
    return download(name, None, ["config.json", "model.safetensors", "pytorch_model.bin", "medusa_lm_head.*"])


def first_facts(load_config: LoadConfig, precision: str | None) -> Facts:
    """The meaning, before an output has settled an automatic precision or the date. Refuses another model's heads."""
    facts = _file_digests(load_config) | {
        "prompt_format": load_config.prompt_format.digest,
        "placement": load_config.placement,
        **spec_of(load_config.options).identity_facts(load_config.options),
    }
    for head in load_config.heads:
        if changes := differences(head.model, model_facts(facts)):
            raise Refusal(
                f"the head {head.path} was fitted on a model that differs from this one in: {', '.join(changes)}. "
                "Run `batchrun tune` again, or remove 'head' from the task"
            )
    facts["precision"] = precision
    if "strftime_now" in str(load_config.checkpoint.chat_template()):
        facts["date"] = date.today().isoformat()
    return facts


def model_facts(facts: Facts) -> Facts:
    """Those that a fitted head depends on. Rounding moves its states too little to matter."""
    return {name: each for name, each in facts.items() if name not in ("precision", "date", "kv_stats", "kv_pruning")}


def _file_digests(load_config: LoadConfig) -> Facts:
    facts = checkpoint_digests(load_config.checkpoint) | {
        "adapter": load_config.adapter.digest() if load_config.adapter else None
    }
    if statistics := load_config.options.kv_stats:
        facts |= {
            "kv_stats": file_digest(statistics),
            "kv_pruning": "budget {}, window {}".format(*load_config.options.pruning),
        }
    return facts


class Meaning:
    """Two facts are open, and follow what the output already has: an automatic precision, and a template's date."""

    def __init__(self, job: Job, folder: OutputFolder, stored: StoredIndex) -> None:
        """`stored` holds the rows of this run's shard."""
        self._job, self._folder = job, folder
        self._load_config = load_config_for(job, folder)
        self.checkpoint = self._load_config.checkpoint
        self._stamps = self._file_stamps()
        self.facts = first_facts(self._load_config, job.set_precision)
        self._open = ["precision"] * (job.precision == "auto") + ["date"] * ("date" in self.facts)

        self.previous = folder.identities().get(stored.newest or "")  # The identity of the newest row.
        self._adopt(self.previous.meaning if self.previous else folder.pinned(PIN))

    @property
    def load_config(self) -> LoadConfig:
        return replace(self._load_config, precision=self.facts["precision"] or "fp32", date=self.facts.get("date"))

    def accepted(self, stored: StoredIndex) -> np.ndarray:
        """For each of the index's fingerprints, whether rows that bear it may stand."""
        if self.facts["precision"] is None:  # This run loaded no model, and nothing was stored when it began.
            self._adopt(self._folder.pinned(PIN))
        return accepted_fingerprints(stored, self._folder.identities(), self.facts, self._job.on_mismatch)

    def refuse_others(self, keys: np.ndarray, stored: StoredIndex) -> None:
        """Rows that have left the manifest count only if no stored row has this meaning."""
        matches = self.accepted(stored)
        if self._job.on_mismatch == "refuse" and not matches.all():
            places, judged = stored.places(keys), stored.current["identity"]
            judged = judged[places[places >= 0]] if matches[judged].any() else judged
            if len(others := judged[~matches[judged]]):
                changes = meaning_changes(stored, self._folder.identities(), self.facts)[others[0]]
                raise self._refusal(f"{len(others):,} rows", changes)
        if pinned := self._folder.pinned(PIN):
            self._refuse_other_shards(pinned)

    def claim(self) -> bool:
        """Pins the meaning. False if a shard that started at the same time settled an open fact otherwise."""
        pinned = self._folder.pin(PIN, self.facts)
        if self.previous is None and self._adopt(pinned):
            return False
        if differences(pinned, self.facts):
            self._refuse_other_shards(pinned)
            self._folder.pin(PIN, self.facts, replace=True)
        if self.checkpoint.commit:
            self._folder.pin_commit(self._job.hub_name, self._job.revision, self.checkpoint.commit)
        return True

    def pin_if_lost(self) -> None:
        if self.facts["precision"] and self._folder.pinned(PIN) is None:
            self.claim()

    def check_files_unchanged(self) -> None:
        """Once a worker has loaded them, since its rows will bear the hashes from before."""
        if (stamps := self._file_stamps()) != self._stamps:
            if not _file_digests(self._load_config).items() <= self.facts.items():
                raise JobError("the files of the model or the adapter changed during the run; finished rows are stored")
            self._stamps = stamps

    def _file_stamps(self) -> list[Stamp | None]:
        others = (
            self._load_config.adapter.weights if self._load_config.adapter else None,
            self._load_config.options.kv_stats,
        )
        return [*self.checkpoint.stamps(), *(stamp_of(path) for path in others if path)]

    def _adopt(self, other: Facts | None) -> bool:
        settled = {name: other[name] for name in self._open if other and other.get(name)}
        is_news = not settled.items() <= self.facts.items()
        self.facts = self.facts | settled
        return is_news

    def _refuse_other_shards(self, pinned: Facts) -> None:
        """A shard with no rows of its own has only the pin to go by."""
        changes = differences(pinned, self.facts)
        is_judged = changes and self._job.on_mismatch == "refuse" and self.previous is None
        if is_judged and (self._folder.parts() or records.live_runs(self._folder)):
            raise self._refusal("rows of other shards", changes)

    def _refusal(self, rows: str, changes: list[str]) -> Refusal:
        return Refusal(
            f"{self._folder.path} holds {rows} that differ from this run in: {', '.join(changes)}. "
            "Give another --output, or --on-mismatch keep or recompute"
        )
