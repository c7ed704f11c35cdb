"""Every setting. Run records store them by name, so none is renamed.

When a default changes, an existing output keeps the one that it was made with: see `manifests/earlier.py`.
"""

from dataclasses import MISSING
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from batchrun.core.settings import checks
from batchrun.core.settings.option import OPTIONS, Option, option, table
from batchrun.core.shards import Shard
from batchrun.core.values import Count, Index, Share

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_MAX_TOKENS = 4096
PRESETS: dict[str, dict[str, Any]] = {
    "plain": {"max_tokens": 200, "temperature": 0.9, "top_k": 40, "top_p": 0.95, "repetition_penalty": 1.1},
    "anti-drift": {"max_tokens": 200, "temperature": 0.7, "min_p": 0.05, "repetition_penalty": 1.1}
    | {"no_repeat_ngram": 3, "guidance": 1.35},
}

# Settings of requests, by the requests that they apply to.
_generation = partial(option, in_records=True, kinds=("generation",))
_decision = partial(option, in_records=True, kinds=("decision",))
_prompt = partial(option, in_records=True, kinds=("generation", "decision"))
_any = partial(option, in_records=True, kinds=("generation", "decision", "typed"))
# In a record, `evidence` or `layout`, say, is more likely to be the user's own column.
_FLAG_ONLY = {"in_records": False}
_STATES = {"in_records": False, "group": "states"}  # The engine must be loaded to keep hidden states for them.
_JSON, _SWITCH = {"parse": checks.parse_json_or_text}, {"parse": checks.parse_json_or_text, "bare": "true"}
_INDICES = {"check": checks.indices, "parse": checks.parse_integers}
_CONSTRAINED = {"conflicts": ("json_schema", "regex")}
_NAME_OR_PATH = {"metavar": "NAME|PATH", "check": checks.name_or_path}
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_loading, _input, _model = (partial(option, group=group) for group in ("loading", "input", "model_files"))


@table("request", as_struct=True)
class Settings:
    """A request's own. Its hash covers those that are not at their defaults, in this order, so new ones go last."""

    system: str | None = _prompt(None, "The system message.")
    raw: bool = _prompt(False, "Do not apply the chat template.")
    chat_template_kwargs: dict[str, Any] | None = _prompt(
        None, "Variables for the template.", "JSON", check=checks.template_variables, **_JSON
    )
    max_tokens: Count | Literal["all"] | None = _generation(
        None,
        "The most tokens to generate. all is the model's length.  [default: 4096, or the room that is left]",
        "N|all",
        check=checks.max_tokens,
        **_JSON,
    )
    temperature: Annotated[float, Meta(ge=0)] = _generation(0.0, "0 is greedy.")
    top_k: Annotated[int, Meta(ge=-1)] = _generation(  # vLLM writes -1 for off.
        0, "Sample among the K likeliest tokens. 0 is off.", "K", normalise=partial(max, 0)
    )
    top_p: Annotated[float, Meta(gt=0, le=1)] = _generation(1.0, "Sample within this much probability.")
    stop: tuple[str, ...] = _generation(
        (), "End at this text, and cut it off.", check=checks.texts, is_repeatable=True, conflicts=("regex",)
    )
    seed: int = _generation(0, "Seeds each request's stream, together with its ids.")
    effort: Literal["low", "high", "auto"] = _any("high", "For a model with an early exit.")
    escalate_below: Share = _any(0.9, "The confidence that effort auto wants.", wanted="a probability, from 0 to 1")
    evidence: Index = _any(0, "Also store the K sentences that best support an answer.", "K", **_STATES)
    tap_layers: tuple[int, ...] = _any((), "Save these layers' states, from 0.", "I,J,...", **_INDICES, **_STATES)
    tap_norm: Literal["final", "none"] = _any(
        "final", "Whether they pass through the model's final norm.", bare="final", needs="tap_layers", **_STATES
    )
    layout: Literal["document-first", "question-first"] = _prompt(
        "document-first", "question-first lets short texts share the question.", **_FLAG_ONLY
    )
    scoring: Literal["letter", "text", "name"] = _decision("letter", "How a decision weighs its options.")
    rotations: int = _decision(1, "Average over N orders of the options.", "N|all", check=checks.rotations, **_JSON)
    json_schema: str | None = _generation(  # As text, since the order of its properties is the order of the output.
        None, "Write only JSON of this schema.", "JSON|FILE", check=checks.json_schema, parse=checks.read_json_text
    )
    regex: str | None = _generation(
        None, "Write only text that matches.", check=checks.regex, conflicts=("json_schema",)
    )
    min_p: Share = _generation(0.0, "Drop tokens below this share of the likeliest.")
    repetition_penalty: float = _generation(1.0, "For tokens that have occurred.", check=checks.penalty)
    no_repeat_ngram: Index = _generation(0, "Never repeat N tokens. 0 is off.")
    guidance: Annotated[float, Meta(ge=0, le=100)] = _generation(
        1.0,
        "Above 1, keeps closer to the prompt.",
        wanted="a number from 0 to 100; 1 is off",
        normalise=lambda strength: 1.0 if abs(strength - 1) <= 1e-6 else strength,
    )
    n: Annotated[int, Meta(ge=1, le=1024)] = _generation(1, "Samples for each request, from one prefill.")
    logprobs: int | None = _generation(
        None, "Store each token's log-probability, and those of the K likeliest.", "K", check=checks.logprobs, **_SWITCH
    )
    stop_token_ids: tuple[int, ...] = _generation((), "End at these tokens.", "I,J,...", **_INDICES, **_CONSTRAINED)
    ignore_eos: bool = _generation(
        False, "Go on past the end-of-text token.", "BOOL", check=checks.boolean_or_zero, **_SWITCH, **_CONSTRAINED
    )
    sanitize_logits: bool = _generation(False, "Replace and count NaN and infinite logits.", **_FLAG_ONLY)
    window: Count | None = _generation(
        None, "Let a generation see only its last N tokens.", conflicts=("evidence", "tap_layers"), **_FLAG_ONLY
    )
    pass1_logits: bool = _any(False, "Save a two-pass model's logits of pass 1.", conflicts=("window",), **_STATES)
    presence_penalty: _Penalty = _generation(0.0, "Taken from the logit of each token that has been written.")
    frequency_penalty: _Penalty = _generation(0.0, "The same, for each time that it has been written.")
    logit_bias: tuple[tuple[int, float], ...] = _generation(
        (), 'Added to logits, like {"42": -100}.', "JSON", check=checks.logit_bias, **_JSON
    )
    continue_final_message: bool = _generation(False, "Go on with a chat's last message, if it is the assistant's.")
    drop_final_message: bool = _generation(
        False, "Leave out such a message, and keep it as the gold answer.", conflicts=("continue_final_message",)
    )
    long: Literal["error", "head", "chunks"] = _prompt(
        "error", "For a document that does not fit: fail, read its start, or read it in chunks.", **_FLAG_ONLY
    )
    chunk_tokens: Count | None = _prompt(
        None, "With --long, bounds a chunk's prompt.  [default: --max-length]", **_FLAG_ONLY
    )
    overlap: Index = _prompt(64, "Tokens that neighbouring chunks have in common.", **_FLAG_ONLY)
    merge: Literal["mean", "max", "any", "list"] = _decision(
        "mean", "How chunks' decisions combine. Generations always give a list.", **_FLAG_ONLY
    )
    reason: int = _decision(
        0, "Write up to N tokens of reasoning before a decision.", check=checks.reason, **_JSON, **_FLAG_ONLY
    )
    thinking_budget: Index | None = _generation(
        None, "Let a reasoning model think, and close its thought after N tokens."
    )


OPTIONS["preset"] = Option(
    "Decoding defaults, which other flags override.", group="request", name="preset", type=Literal[*PRESETS]
)


@table("model_files")
class FileOptions:
    """Those that only a single-file model takes."""

    tokenizer: str | None = option(None, "For a .pt or .gguf model.  [default: its own]", **_NAME_OR_PATH)
    model_config: dict[str, Any] | None = option(
        None, "Overrides a .pt model's config.", "JSON|FILE", parse=checks.read_json
    )
    pass2: Path | None = option(None, "The parameters of a LULUV2 model's second pass.")
    passes: Annotated[int, Meta(ge=1, le=2)] | None = option(None, "1 runs a LULUV2 base model alone.", "1|2")
    model_code: Path | None = option(None, "A Quazimoto model's model.py, which is run with your rights.")


@table("engine")
class EngineOptions:
    """How an engine is to run. None leaves a value to the engine."""

    execution: Literal["cached", "full"] = _loading("cached", "full runs each request alone, as a reference.")
    kernels: Literal["auto", "plain"] = _loading("auto", "plain uses only stock PyTorch.")
    max_length: Count | None = _model(None, "Bound on prompt plus max_tokens.  [default: the model's]")
    cache_bytes: Count | None = _loading(
        None,
        "Each worker's key-value cache, like 2GB.  [default: from --memory-fraction]",
        "SIZE",
        spelling="--cache-size",
        parse=checks.parse_size,
        show="{}B".format,
    )
    step_tokens: Count | None = _loading(None, "Tokens per forward pass.  [default: by device]")
    memory_fraction: Annotated[float, Meta(gt=0, le=1)] | None = _loading(
        None, "Of the memory left by the weights.  [default: 0.9 on a GPU, 0.5 on a CPU]", conflicts=("cache_bytes",)
    )
    max_batch: Count | None = option(None, "The most sequences to run at once.  [default: by device]")
    speculate: Literal["ngram", "mtp", "medusa", "eagle3", "draft"] | None = option(
        None, "Guess tokens ahead while few sequences run. It changes no answer."
    )
    draft: str | None = option(None, "The drafter's weights.", needs="speculate", **_NAME_OR_PATH)
    draft_tokens: Annotated[int, Meta(ge=1, le=256)] | None = option(
        None, "Always guess N.  [default: what pays]", needs="speculate"
    )
    speculation_trace: Path | None = option(None, "A file that gets a JSON line for each draft.", needs="speculate")
    kv_stats: Path | None = option(
        None,
        "Statistics for pruning the cache, which is lossy.",
        conflicts=("speculate", "window", "pass1_logits"),
        because="in a pruned cache, a token's slot is not its position",
    )
    kv_budget: Count | None = option(None, "Tokens to keep, with the prompt.  [default: 2048]", needs="kv_stats")
    kv_window: Count | None = option(None, "Newest tokens that stay.  [default: 128, or budget / 4]", needs="kv_stats")
    engine: Literal["batchrun", "vllm"] = _model("batchrun", "vllm has tensor parallelism, and more models.")
    engine_option: tuple[str, ...] = _model(
        (), "One of vLLM's own arguments.", "KEY=VALUE", check=checks.assignments, is_repeatable=True
    )

    @property
    def pruning(self) -> tuple[int, int]:
        """The budget, and the window."""
        budget = self.kv_budget or 2048
        return budget, self.kv_window or max(min(128, budget // 4), 1)


@table("run")
class JobOptions:
    manifest: tuple[Path, ...] = _input(
        MISSING, "A table, a folder, a pattern, a URL, or earlier results.", check=checks.paths, is_repeatable=True
    )
    model: str = option(DEFAULT_MODEL, "A hub name, a folder, or a .gguf or .pt file.", group="alone", **_NAME_OR_PATH)
    revision: str | None = _model(None, "A branch, tag or commit of a model on the hub.", "REV")
    output: Path | None = _input(
        None, "The results folder.  [default: <manifest stem>.results]", check=checks.local_path
    )
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8", "int8-dynamic"] = _loading(
        "auto", "auto: that of the stored rows, else bf16 where it is native, else fp32."
    )
    adapter: Path | None = _model(None, "A LoRA adapter: a safetensors file or a PEFT folder.")
    placement: Literal["question", "full"] | None = _model(
        None,
        "Adapt the tokens after the document, or all.  [default: full for a PEFT folder, else question]",
        needs="adapter",
    )
    prompt_format: Path | None = _model(None, "A JSON or TOML file of wordings.")
    chat_template: Path | None = _model(None, "A Jinja file that replaces the model's chat template.")
    pdf: Literal["text", "images", "skip-scans"] = option("text", "How to read a PDF.", group="request")
    gold_as: Literal["text", "letter", "index", "number"] | None = option(
        None, "How the gold values of a task's examples name options. index counts from 0.", group="request"
    )
    task: Path | None = _input(
        None, "A file that says what to ask of each row.", conflicts=("questions", "document_field", "id_field")
    )
    questions: Path | None = _input(None, "A JSON Lines file of questions to ask about each row.")
    document_field: str | None = _input(None, "The column with the text.  [default: document]", "NAME")
    id_field: str | None = _input(None, "The column with the id.  [default: id]", "NAME")
    encoding: str | None = _input(None, "Of a manifest that is not UTF-8.", "NAME", check=checks.encoding)
    columns: str | None = _input(None, "The columns' names, for a table without a header.", "A,B,...")
    table: str | None = _input(None, "The sheet of a workbook, or the list in a JSON object.", "NAME")
    devices: str | None = _loading(
        None, "Where to run.  [default: every visible GPU, else the CPU]", "cpu|0,1,...", check=checks.devices
    )
    workers: Count | None = option(None, "Processes with a model each.  [default: one per GPU, or one on the CPU]")
    gpus_per_worker: Count | None = _loading(None, "Spread the model over N GPUs.  [default: 1]")
    shard: Shard | None = option(
        None,
        "Run one of N shards, from 0.  [default: from SLURM, else all]",
        "I/N",
        group="alone",
        check=checks.shard,
        parse=Shard.parse,
    )
    shard_by: str | None = option(None, "Keep records with one value of this field in one shard.", "FIELD")
    limit: Count | None = option(None, "Take only the manifest's first N requests.")
    sample: Count | None = option(None, "Try N random rows, and estimate the whole job's time.", conflicts=("limit",))
    stall_timeout: Annotated[float, Meta(gt=0)] = option(600.0, "Replace a worker that is silent this long.", "SECONDS")
    retry_errors: bool = option(False, "Do the stored error rows again.")
    allow_errors: bool = option(False, "Exit with 0, not 3, despite error rows.")
    prune: bool = option(False, "On completion, set aside rows that have left the manifest.")
    on_mismatch: Literal["refuse", "keep", "recompute"] = option(
        "refuse", "What to do with stored rows of another model or precision."
    )


RECORD_SETTINGS = {name: each for name, each in OPTIONS.items() if each.in_records}


def options_in(*groups: str) -> list[Option]:
    """A setting's name stands for a group of one."""
    return list({x.name: x for group in groups for x in OPTIONS.values() if group in (x.group, x.name)}.values())
