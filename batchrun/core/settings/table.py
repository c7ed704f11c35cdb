"""Declares every setting, as a field of one of the four classes that hold a job's settings.

Each field is also a command-line flag, a keyword of the Python API and a key of a task file. A declaration gives the
default, then the help text, then keywords that `Option` explains. After a change, run `scripts/flags_reference.py` to
regenerate the flag reference in the docs.

Never rename a setting, because each run saves its settings by name in the output folder. When a default changes, an
existing output folder keeps the default that it was created with: see `manifests/earlier.py`.
"""

from dataclasses import MISSING
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from batchrun.core.settings import checks
from batchrun.core.settings.option import OPTIONS, Heading, Option, option, table
from batchrun.core.shards import Shard
from batchrun.core.values import Count, Index, Share

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PLAIN_STUDENT = "plain"  # The value of --student for the job's own model, without rotations and reasoning.
DEFAULT_MAX_TOKENS = 4096
_DEFAULT_KV_BUDGET = 2048
_DEFAULT_KV_WINDOW = 128
PRESETS: dict[str, dict[str, Any]] = {
    "plain": {"max_tokens": 200, "temperature": 0.9, "top_k": 40, "top_p": 0.95, "repetition_penalty": 1.1},
    "anti-drift": {
        "max_tokens": 200,
        "temperature": 0.7,
        "min_p": 0.05,
        "repetition_penalty": 1.1,
        "no_repeat_ngram": 3,
        "guidance": 1.35,
    },
}

# These are shorthands for `option`, named after the kinds of request that the setting affects. A "generation" writes
# text, a "decision" picks among given options, and a "typed" request is a decision with a fixed prompt.
#
# A record of the manifest (the job's input) can set these through a field of the same name. `is_record_field=False`
# turns that off for names like `evidence` or `layout`, which are more likely to be the user's own columns.
_for_generations = partial(option, is_record_field=True, kinds=("generation",))
_for_decisions = partial(option, is_record_field=True, kinds=("decision",))
_for_prompts = partial(option, is_record_field=True, kinds=("generation", "decision"))
_for_all_kinds = partial(option, is_record_field=True, kinds=("generation", "decision", "typed"))

_AdditivePenalty = Annotated[float, Meta(ge=-2, le=2)]


@table("request", as_struct=True)
class Settings:
    """The settings of one request.

    A request's hash covers the settings that differ from their defaults, in the order declared. Add new settings at
    the end, so that stored hashes stay valid.
    """

    system: str | None = _for_prompts(None, "The system message.", heading=Heading.COMMON)
    raw: bool = _for_prompts(False, "Do not apply the chat template.", heading=Heading.PROMPTS)
    chat_template_kwargs: dict[str, Any] | None = _for_prompts(
        None,
        "Variables for the chat template.",
        heading=Heading.PROMPTS,
        metavar="JSON",
        check=checks.template_variables,
        parse=checks.parse_json_or_text,
    )
    max_tokens: Count | Literal["all"] | None = _for_generations(
        None,
        "The most tokens to generate. all is the model's context length.",
        heading=Heading.COMMON,
        metavar="N|all",
        default_text=f"{DEFAULT_MAX_TOKENS}, or the room that is left",
        check=checks.max_tokens,
        parse=checks.parse_json_or_text,
    )
    temperature: Annotated[float, Meta(ge=0)] = _for_generations(
        0.0, "The sampling temperature. 0 is greedy.", heading=Heading.COMMON
    )
    top_k: Annotated[int, Meta(ge=-1)] = _for_generations(
        0,
        "Sample among the K likeliest tokens. 0 is off.",
        heading=Heading.GENERATION,
        metavar="K",
        normalise=checks.normalised_top_k,
    )
    top_p: Annotated[float, Meta(gt=0, le=1)] = _for_generations(
        1.0, "Sample among the likeliest tokens that add up to this probability.", heading=Heading.GENERATION
    )
    stop: tuple[str, ...] = _for_generations(
        (),
        "A stop string, which is cut from the output. May be repeated.",
        heading=Heading.GENERATION,
        check=checks.texts,
        is_repeatable=True,
        conflicts=("regex",),
    )
    seed: int = _for_generations(0, "Seeds each request's sampling, together with its ids.", heading=Heading.GENERATION)
    effort: Literal["low", "high", "auto"] = _for_all_kinds(
        "high",
        "low takes a model's early exit, high runs every layer, and auto goes by confidence.",
        heading=Heading.EARLY_EXIT,
    )
    escalate_below: Share = _for_all_kinds(
        0.9,
        "With --effort auto, run every layer when the exit's confidence is below this.",
        heading=Heading.EARLY_EXIT,
        wanted="a probability, from 0 to 1",
    )
    evidence: Index = _for_all_kinds(
        0,
        "Also store the K sentences that best support an answer.",
        heading=Heading.STATES,
        metavar="K",
        group="states",
        is_record_field=False,
    )
    tap_layers: tuple[int, ...] = _for_all_kinds(
        (),
        "Save the hidden states of these layers, counted from 0.",
        heading=Heading.STATES,
        metavar="I,J,...",
        group="states",
        is_record_field=False,
        check=checks.indices,
        parse=checks.parse_integers,
    )
    tap_norm: Literal["final", "none"] = _for_all_kinds(
        "final",
        "Whether saved hidden states pass through the model's final norm.",
        heading=Heading.STATES,
        group="states",
        is_record_field=False,
        bare="final",
        needs="tap_layers",
    )
    layout: Literal["document-first", "question-first"] = _for_prompts(
        "document-first",
        "The order of a prompt. question-first lets short texts share the question as a prefix.",
        heading=Heading.PROMPTS,
        is_record_field=False,
    )
    scoring: Literal["letter", "text", "name"] = _for_decisions(
        "letter", "Score each option by the probability of its letter, its text or its name.", heading=Heading.DECISIONS
    )
    rotations: int = _for_decisions(
        1,
        "Average the probabilities over N orders of the options.",
        heading=Heading.DECISIONS,
        metavar="N|all",
        check=checks.rotations,
        parse=checks.parse_json_or_text,
    )
    # The schema is kept as text to preserve the order of its properties, which the model writes in that order.
    json_schema: str | None = _for_generations(
        None,
        "Generate only JSON of this schema.",
        heading=Heading.COMMON,
        metavar="JSON|FILE",
        check=checks.json_schema,
        parse=checks.read_json_text,
    )
    regex: str | None = _for_generations(
        None,
        "Generate only text that matches this regular expression.",
        heading=Heading.GENERATION,
        check=checks.regex,
        conflicts=("json_schema",),
    )
    min_p: Share = _for_generations(
        0.0, "Drop tokens whose probability is below this fraction of the highest.", heading=Heading.GENERATION
    )
    repetition_penalty: float = _for_generations(
        1.0,
        "Penalise tokens that are in the prompt or the output. 1 is off.",
        heading=Heading.GENERATION,
        check=checks.repetition_penalty,
    )
    no_repeat_ngram: Index = _for_generations(
        0, "Never repeat an n-gram of N tokens. 0 is off.", heading=Heading.GENERATION
    )
    guidance: Annotated[float, Meta(ge=0, le=100)] = _for_generations(
        1.0,
        "Classifier-free guidance. Above 1, the output keeps closer to the prompt.",
        heading=Heading.GENERATION,
        wanted="a number from 0 to 100; 1 is off",
        normalise=checks.normalised_guidance,
    )
    n: Annotated[int, Meta(ge=1, le=1024)] = _for_generations(
        1, "Samples for each request, from one prefill.", heading=Heading.GENERATION
    )
    logprobs: int | None = _for_generations(
        None,
        "Store each token's log-probability, and those of the K likeliest.",
        heading=Heading.GENERATION,
        metavar="K",
        check=checks.logprobs,
        parse=checks.parse_json_or_text,
        bare="true",
    )
    stop_token_ids: tuple[int, ...] = _for_generations(
        (),
        "Stop at any of these tokens.",
        heading=Heading.GENERATION,
        metavar="I,J,...",
        check=checks.indices,
        parse=checks.parse_integers,
        conflicts=("json_schema", "regex"),
    )
    ignore_eos: bool = _for_generations(
        False,
        "Go on past the end-of-sequence token.",
        heading=Heading.GENERATION,
        metavar="BOOL",
        parse=checks.parse_json_or_text,
        bare="true",
        conflicts=("json_schema", "regex"),
    )
    sanitize_logits: bool = _for_generations(
        False, "Replace and count NaN and infinite logits.", heading=Heading.GENERATION, is_record_field=False
    )
    window: Count | None = _for_generations(
        None,
        "Let a generation see only its last N tokens.",
        heading=Heading.GENERATION,
        is_record_field=False,
        conflicts=("evidence", "tap_layers"),
    )
    pass1_logits: bool = _for_all_kinds(
        False,
        "Save the logits of a two-pass model's first pass.",
        heading=Heading.STATES,
        group="states",
        is_record_field=False,
        conflicts=("window",),
    )
    presence_penalty: _AdditivePenalty = _for_generations(
        0.0, "Subtracted once from the logit of each token that has been generated.", heading=Heading.GENERATION
    )
    frequency_penalty: _AdditivePenalty = _for_generations(
        0.0, "Subtracted from a token's logit for each time that it has been generated.", heading=Heading.GENERATION
    )
    logit_bias: tuple[tuple[int, float], ...] = _for_generations(
        (),
        'Added to the logits of these token ids, like {"42": -100}.',
        heading=Heading.GENERATION,
        metavar="JSON",
        check=checks.logit_bias,
        parse=checks.parse_json_or_text,
    )
    continue_final_message: bool = _for_generations(
        False, "Continue a chat's last message, if it is the assistant's.", heading=Heading.PROMPTS
    )
    drop_final_message: bool = _for_generations(
        False,
        "Leave out a chat's final assistant message, and keep it as the gold answer.",
        heading=Heading.PROMPTS,
        conflicts=("continue_final_message",),
    )
    long: Literal["error", "head", "chunks"] = _for_prompts(
        "error",
        "For a document that does not fit: fail, read its start, or read it in chunks.",
        heading=Heading.DOCUMENTS,
        is_record_field=False,
    )
    chunk_tokens: Count | None = _for_prompts(
        None,
        "With --long, the most tokens in a chunk's prompt. For a perplexity, the tokens in a window.",
        heading=Heading.DOCUMENTS,
        default_text="--max-length",
        is_record_field=False,
    )
    overlap: Index = _for_prompts(
        64, "Tokens that neighbouring chunks have in common.", heading=Heading.DOCUMENTS, is_record_field=False
    )
    merge: Literal["mean", "max", "any", "list"] = _for_decisions(
        "mean",
        "How the chunks' decisions combine. Generations always give a list.",
        heading=Heading.DOCUMENTS,
        is_record_field=False,
    )
    reason: int = _for_decisions(
        0,
        "Generate up to N tokens of reasoning before a decision.",
        heading=Heading.DECISIONS,
        is_record_field=False,
        check=checks.reason,
        parse=checks.parse_json_or_text,
    )
    thinking_budget: Index | None = _for_generations(
        None, "Let a reasoning model think, and close its thought after N tokens.", heading=Heading.GENERATION
    )
    prompt_name: str | None = option(
        None,
        "Put this one of an embedding model's own prompts before each text, such as query.",
        heading=Heading.EMBEDDINGS,
        metavar="NAME",
        default_text="the model's",
        kinds=("embedding",),
    )
    dimensions: Count | None = option(
        None, "Keep only the first N dimensions of an embedding.", heading=Heading.EMBEDDINGS, kinds=("embedding",)
    )
    prompt_logprobs: int | None = _for_generations(
        None,
        "Store the log-probability of each token of a generation's prompt, and those of the K likeliest.",
        heading=Heading.LIKELIHOODS,
        metavar="K",
        check=checks.logprobs,
        parse=checks.parse_json_or_text,
        bare="true",
    )
    stride: Count | None = option(
        None,
        "Score N new tokens in each further window of a perplexity. Fewer get more context, and cost more.",
        heading=Heading.LIKELIHOODS,
        default_text="a whole window",
    )


# `preset` is not a field of any class, because it is expanded into its settings from PRESETS when a job is created.
OPTIONS["preset"] = Option(
    help="A set of sampling defaults, which other flags override.",
    heading=Heading.GENERATION,
    group="request",
    name="preset",
    type=Literal[*PRESETS],
)


@table("model_files")
class FileOptions:
    """The settings that apply only to a model in a single .pt or .gguf file."""

    tokenizer: str | None = option(
        None,
        "The tokenizer for a .pt or .gguf model.",
        heading=Heading.SINGLE_FILE,
        metavar="NAME|PATH",
        default_text="its own",
        check=checks.name_or_path,
    )
    model_config: dict[str, Any] | None = option(
        None,
        "Overrides a .pt model's config.",
        heading=Heading.SINGLE_FILE,
        metavar="JSON|FILE",
        parse=checks.read_json,
    )
    pass2: Path | None = option(None, "The parameters of a LULUV2 model's second pass.", heading=Heading.SINGLE_FILE)
    passes: Annotated[int, Meta(ge=1, le=2)] | None = option(
        None, "1 runs a LULUV2 base model alone.", heading=Heading.SINGLE_FILE, metavar="1|2"
    )
    model_code: Path | None = option(
        None, "A Quazimoto model's model.py, which is run with your rights.", heading=Heading.SINGLE_FILE
    )


@table("engine")
class EngineOptions:
    """The settings of the inference engine. Where a value is None, the engine chooses it."""

    execution: Literal["cached", "full"] = option(
        "cached", "full runs each request alone, as a reference.", heading=Heading.ENGINE, group="loading"
    )
    kernels: Literal["auto", "plain"] = option(
        "auto",
        "plain uses only PyTorch's own operators.",
        heading=Heading.ENGINE,
        group="loading",
    )
    max_length: Count | None = option(
        None,
        "The context length: the most tokens in a prompt plus its max_tokens.",
        heading=Heading.MODEL,
        default_text="the model's",
        group="model_files",
    )
    cache_bytes: Count | None = option(
        None,
        "The size of each worker's KV cache, like 2GB.",
        heading=Heading.HARDWARE,
        metavar="SIZE",
        default_text="from --memory-fraction",
        group="loading",
        spelling="--cache-size",
        parse=checks.parse_size,
        to_text="{}B".format,
    )
    step_tokens: Count | None = option(
        None,
        "The most tokens in a forward pass.",
        heading=Heading.HARDWARE,
        default_text="by device",
        group="loading",
    )
    memory_fraction: Annotated[float, Meta(gt=0, le=1)] | None = option(
        None,
        "The fraction to use of the memory that the weights leave.",
        heading=Heading.HARDWARE,
        default_text="0.9 on a GPU, 0.5 on a CPU",
        group="loading",
        conflicts=("cache_bytes",),
    )
    max_batch: Count | None = option(
        None, "The most sequences to run at once.", heading=Heading.HARDWARE, default_text="by device"
    )
    speculate: Literal["ngram", "mtp", "medusa", "eagle3", "draft", "none"] | None = option(
        None,
        "How to propose draft tokens while few sequences run. It changes no answer.",
        heading=Heading.SPECULATION,
        default_text="ngram on most CPUs",
    )
    draft: str | None = option(
        None,
        "The weights of the draft model or the draft heads.",
        heading=Heading.SPECULATION,
        metavar="NAME|PATH",
        check=checks.name_or_path,
        needs="speculate",
    )
    draft_tokens: Annotated[int, Meta(ge=1, le=256)] | None = option(
        None,
        "Draft tokens per step.",
        heading=Heading.SPECULATION,
        default_text="adaptive",
        needs="speculate",
    )
    speculation_trace: Path | None = option(
        None, "A file that gets a JSON line for each draft.", heading=Heading.SPECULATION, needs="speculate"
    )
    kv_stats: Path | None = option(
        None,
        "Prune the KV cache, which is lossy, by this file from `batchrun kv-stats`.",
        heading=Heading.PRUNING,
        conflicts=("speculate", "window", "pass1_logits"),
        conflict_reason="in a pruned cache, a token's slot is not its position",
    )
    kv_budget: Count | None = option(
        None,
        "Tokens to keep in a sequence's KV cache, including the prompt.",
        heading=Heading.PRUNING,
        default_text=str(_DEFAULT_KV_BUDGET),
        needs="kv_stats",
    )
    kv_window: Count | None = option(
        None,
        "The newest tokens, which are never pruned.",
        heading=Heading.PRUNING,
        default_text=f"{_DEFAULT_KV_WINDOW}, or budget / 4",
        needs="kv_stats",
    )
    engine: Literal["batchrun", "vllm"] = option(
        "batchrun",
        "The inference engine. vllm has tensor parallelism, and more models.",
        heading=Heading.ENGINE,
        group="model_files",
    )
    engine_option: tuple[str, ...] = option(
        (),
        "One of vLLM's own arguments. May be repeated.",
        heading=Heading.ENGINE,
        metavar="KEY=VALUE",
        group="model_files",
        check=checks.assignments,
        is_repeatable=True,
    )

    @property
    def drafter(self) -> str | None:
        """The drafter that was asked for by name, if any."""
        return None if self.speculate == "none" else self.speculate

    @property
    def pruning(self) -> tuple[int, int]:
        """The budget and the window of KV cache pruning, in tokens, with their defaults filled in."""
        budget = self.kv_budget or _DEFAULT_KV_BUDGET
        default_window = max(min(_DEFAULT_KV_WINDOW, budget // 4), 1)
        return budget, self.kv_window or default_window


@table("run")
class JobOptions:
    """What a job reads and writes, with which model, and how it is split among processes."""

    manifest: tuple[Path, ...] = option(
        MISSING,  # The manifest is required, so it has no default.
        "The input: a table, a folder, a pattern, a URL, or earlier results. May be repeated.",
        heading=Heading.COMMON,
        group="input",
        check=checks.paths,
        is_repeatable=True,
    )
    model: str = option(
        DEFAULT_MODEL,
        "A hub name, a folder, or a .gguf or .pt file.",
        heading=Heading.COMMON,
        metavar="NAME|PATH",
        default_text=f"$BATCHRUN_MODEL, else {DEFAULT_MODEL}",
        group="alone",
        check=checks.name_or_path,
    )
    revision: str | None = option(
        None,
        "A branch, tag or commit of a model on the hub.",
        heading=Heading.MODEL,
        metavar="REV",
        group="model_files",
    )
    output: Path | None = option(
        None,
        "The results folder.",
        heading=Heading.COMMON,
        default_text="<manifest stem>.results",
        group="input",
        check=checks.local_path,
    )
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8", "int8-dynamic"] = option(
        "auto",
        "auto is that of the stored rows, else bf16 where it is native, else fp32.",
        heading=Heading.COMMON,
        group="loading",
    )
    adapter: Path | None = option(
        None, "A LoRA adapter: a safetensors file or a PEFT folder.", heading=Heading.MODEL, group="model_files"
    )
    placement: Literal["question", "full"] | None = option(
        None,
        "Apply the adapter to the tokens after the document, or to all.",
        heading=Heading.MODEL,
        default_text="full for a PEFT folder, else question",
        group="model_files",
        needs="adapter",
    )
    prompt_format: Path | None = option(
        None, "A JSON or TOML file that rewords the built-in prompts.", heading=Heading.PROMPTS, group="model_files"
    )
    chat_template: Path | None = option(
        None, "A Jinja file that replaces the model's chat template.", heading=Heading.PROMPTS, group="model_files"
    )
    pdf: Literal["text", "images", "skip-scans"] = option(
        "text", "How to read a PDF.", heading=Heading.DOCUMENTS, group="request"
    )
    gold_as: Literal["text", "letter", "index", "number"] | None = option(
        None,
        "How the gold values of a task's few-shot examples name options. index counts from 0.",
        heading=Heading.DECISIONS,
        group="request",
    )
    task: Path | None = option(
        None,
        "A task file, which says what to ask of each row.",
        heading=Heading.COMMON,
        group="input",
        conflicts=("questions", "document_field", "id_field"),
    )
    questions: Path | None = option(
        None, "A JSON Lines file of questions to ask about each row.", heading=Heading.INPUT, group="input"
    )
    document_field: str | None = option(
        None,
        "The column with the text.",
        heading=Heading.INPUT,
        metavar="NAME",
        default_text="document",
        group="input",
    )
    id_field: str | None = option(
        None,
        "The column with the id.",
        heading=Heading.INPUT,
        metavar="NAME",
        default_text="id",
        group="input",
    )
    encoding: str | None = option(
        None,
        "The text encoding of a manifest that is not UTF-8.",
        heading=Heading.INPUT,
        metavar="NAME",
        group="input",
        check=checks.encoding,
    )
    columns: str | None = option(
        None,
        "The columns' names, for a table without a header.",
        heading=Heading.INPUT,
        metavar="A,B,...",
        group="input",
    )
    table: str | None = option(
        None,
        "The sheet of a workbook, or the list in a JSON object.",
        heading=Heading.INPUT,
        metavar="NAME",
        group="input",
    )
    devices: str | None = option(
        None,
        "Where to run.",
        heading=Heading.COMMON,
        metavar="cpu|0,1,...",
        default_text="every visible GPU, else the CPU",
        group="loading",
        check=checks.devices,
    )
    workers: Count | None = option(
        None,
        "Worker processes, each with a copy of the model.",
        heading=Heading.HARDWARE,
        default_text="one per GPU, or one on the CPU",
    )
    gpus_per_worker: Count | None = option(
        None,
        "Spread the model over N GPUs.",
        heading=Heading.HARDWARE,
        default_text="1",
        group="loading",
    )
    shard: Shard | None = option(
        None,
        "Run shard I of N, counted from 0.",
        heading=Heading.RESUMING,
        metavar="I/N",
        default_text="from SLURM, else all",
        group="alone",
        check=checks.shard,
        parse=Shard.parse,
    )
    shard_by: str | None = option(
        None, "Keep the records with one value of this field in one shard.", heading=Heading.RESUMING, metavar="FIELD"
    )
    limit: Count | None = option(None, "Take only the manifest's first N requests.", heading=Heading.COMMON)
    sample: Count | None = option(
        None, "Try N random rows, and estimate the whole job's time.", heading=Heading.COMMON, conflicts=("limit",)
    )
    stall_timeout: Annotated[float, Meta(gt=0)] = option(
        600.0, "Replace a worker that is silent this long.", heading=Heading.RESUMING, metavar="SECONDS"
    )
    retry_errors: bool = option(False, "Compute the stored error rows again.", heading=Heading.RESUMING)
    allow_errors: bool = option(False, "Exit with 0, not 3, despite error rows.", heading=Heading.RESUMING)
    prune: bool = option(False, "On completion, set aside rows that have left the manifest.", heading=Heading.RESUMING)
    on_mismatch: Literal["refuse", "keep", "recompute"] = option(
        "refuse", "What to do with stored rows of another model or precision.", heading=Heading.RESUMING
    )
    agreement: Annotated[float, Meta(gt=0, le=1)] | None = option(
        None,
        "Let a cheap student answer easy rows, so that at least this share of the labels equal the model's.",
        heading=Heading.STUDENTS,
        wanted="a share above 0 and up to 1, like 0.95",
    )
    confidence: Annotated[float, Meta(gt=0, lt=1)] = option(
        0.95,
        "The probability with which a question's promises hold.",
        heading=Heading.STUDENTS,
        wanted="a probability above 0 and below 1, like 0.95",
    )
    student: str | None = option(
        None,
        f"An embedding model or a small language model. {PLAIN_STUDENT} is the model without rotations and reasoning.",
        heading=Heading.STUDENTS,
        metavar=f"NAME|PATH|{PLAIN_STUDENT}",
        default_text=f"$BATCHRUN_ENCODER, else {DEFAULT_ENCODER}",
        check=checks.name_or_path,
    )


# The settings that a manifest record can set for itself.
RECORD_SETTINGS = {name: setting for name, setting in OPTIONS.items() if setting.is_record_field}


def options_in(*groups: str) -> list[Option]:
    """Return the settings of these groups, without duplicates. Pass a setting's name to select just that setting.

    The groups are:

    - `input`: what is read, and where the results go.
    - `model_files`: the model's files, and its other settings that affect how prompts are built.
    - `request`: the defaults for each request.
    - `states`: request settings that only work if the engine was loaded with support for keeping hidden states.
    - `loading`: how the weights are put on a device.
    - `engine`: how a loaded model generates.
    - `run`: how a job is carried out.
    - `alone`: settings that belong to none of the above, which callers select by name.
    """
    selected = {}
    for group in groups:
        for setting in OPTIONS.values():
            if group in (setting.group, setting.name):
                selected[setting.name] = setting
    return list(selected.values())
