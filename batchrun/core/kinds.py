"""The registry of request kinds, used by the parser, the engines and the exports. It does not import torch.

A "generation" writes text, and a "decision" gives a probability for each of a list of choices. A "record" is one entry
of the user's input file, which the parser turns into a `Query`.

To add a kind, give it an entry in `KINDS` and write its class in `runtime/kinds/`. A new column of the results also
needs a line in `io/schema.py`, and a field of `Answer` in `core/requests.py`.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from batchrun.core.settings.table import DEFAULT_ENCODER, options_in

# The values of the results' `kind` column for the built-in kinds.
GENERATION = "generation"
DECISION = "decision"
EMBEDDING = "embedding"
LOGLIKELIHOOD = "loglikelihood"
PERPLEXITY = "perplexity"

CLASSIFIER = "classifier"  # The key of a decision that a classifier, a reranker or a reward model makes.
ECHO = "echo"  # The key of a generation of no tokens, which only scores its prompt.
ENCODER_KINDS = (EMBEDDING, CLASSIFIER)

# The fields of a record that go into the prompt.
INPUT_FIELDS = ("prompt", "messages", "prompt_token_ids", "document", "document_path", "question", "choices")
_CUTTING_SETTINGS = frozenset(("long", "chunk_tokens"))


@dataclass(frozen=True, kw_only=True)
class RequestKind:
    """The properties of a kind of request that do not depend on a model."""

    # The class that makes its prompts and its answer, as "module:Class". Only an engine imports it. It is None for
    # the kinds that an encoder answers (`runtime/encoders/`).
    implementation: str | None
    # Whether a record selects this kind explicitly by its key in `KINDS`, as its `kind` or `type`. Otherwise the kind
    # is inferred from the record's fields: see `kind_asked_by` and `Query.kind`.
    is_named: bool = True
    # The first format of results that had it. In an output begun before that, its key is the user's own data.
    first_format: int = 1
    # The fields that only a record of this kind has. In any other, they are the user's own columns.
    own_fields: tuple[str, ...] = ()
    # The INPUT_FIELDS that it accepts. A record that selects the kind explicitly and has any other gets an error.
    inputs: Collection[str]
    # The names of the settings that affect it. All others are left out of its queries and their hashes.
    settings: Collection[str] = ()
    # The value written to the results' `kind` column.
    stored_as: str
    # Whether its answer is generated token by token. Otherwise it is read from the model's output for its prompts.
    generates: bool = False
    # The columns that it adds in `export --wide`. Each is a results column, or is derived in `results/wide_cells.py`.
    wide_columns: tuple[str, ...]
    # The extra columns that it adds there when long documents are split up with `--long chunks`.
    wide_chunk_columns: tuple[str, ...] = ()

    @property
    def is_decision(self) -> bool:
        """Whether its answer is a probability for each of the request's choices."""
        return self.stored_as == DECISION


def settings_for(group: str) -> frozenset[str]:
    """Return the names of the settings that are declared to apply to a group, such as "generation"."""
    return frozenset(option.name for option in options_in("request", "states") if group in option.kinds)


def _decision(implementation: str, label_column: str = "label") -> RequestKind:
    """Build the `KINDS` entry for a decision kind, which applies to records that have `choices`."""
    return RequestKind(
        implementation=implementation,
        is_named=False,
        inputs=("prompt", "messages", "document", "document_path", "question", "choices"),
        settings=settings_for("decision"),
        stored_as=DECISION,
        wide_columns=(label_column, "confidence"),
        wide_chunk_columns=("chunk",),
    )


KINDS: dict[str, RequestKind] = {
    "generation": RequestKind(
        implementation="batchrun.runtime.kinds.generation:TextGeneration",
        is_named=False,
        inputs=("prompt", "messages", "prompt_token_ids", "document", "document_path", "question"),
        settings=settings_for("generation"),
        stored_as=GENERATION,
        generates=True,
        wide_columns=("text", "truncated"),
        wide_chunk_columns=("texts",),
    ),
    # The `scoring` setting picks one of these three, which score each choice by its letter, its name or its full text.
    "letter": _decision("batchrun.runtime.kinds.letters:Letters"),
    "name": _decision("batchrun.runtime.kinds.names:Names"),
    "text": _decision("batchrun.runtime.kinds.text:OptionTexts"),
    # The job chooses how to ask a task's question, unless the task says (see `core/strategy.py`).
    "auto": _decision("batchrun.runtime.kinds.automatic:Automatic"),
    # Any number of the choices may apply, so each is asked as a yes/no question.
    "multi_label": _decision("batchrun.runtime.kinds.letters:MultiLabel", label_column="labels"),
    # A decision in a fixed JSON prompt that some models were trained on. Its records have a `primitive` field.
    "typed": RequestKind(
        implementation="batchrun.runtime.kinds.typed:Typed",
        is_named=False,
        inputs=(),  # It has fields of its own: see `manifests/shapes/typed.py`.
        settings=settings_for("typed"),
        stored_as=DECISION,
        wide_columns=("label", "confidence"),
    ),
    EMBEDDING: RequestKind(
        implementation=None,
        first_format=5,
        own_fields=("prompt_name", "dimensions"),
        inputs=("prompt", "document", "document_path"),
        settings=settings_for("embedding") | _CUTTING_SETTINGS,
        stored_as=EMBEDDING,
        wide_columns=("embedding",),
    ),
    CLASSIFIER: RequestKind(
        implementation=None,
        first_format=5,
        inputs=("prompt", "messages", "document", "document_path", "question", "choices"),
        settings=_CUTTING_SETTINGS,
        stored_as=DECISION,
        wide_columns=("label", "confidence"),
    ),
    LOGLIKELIHOOD: RequestKind(
        implementation="batchrun.runtime.kinds.likelihood:LogLikelihood",
        first_format=7,
        own_fields=("context", "continuation", "continuation_token_ids"),
        inputs=("prompt", "messages", "prompt_token_ids", "document", "document_path", "question"),
        settings=("system", "raw", "chat_template_kwargs", "layout", "logprobs"),
        stored_as=LOGLIKELIHOOD,
        wide_columns=("loglikelihood", "is_greedy"),
    ),
    PERPLEXITY: RequestKind(
        implementation="batchrun.runtime.kinds.likelihood:Perplexity",
        first_format=7,
        inputs=("document", "document_path", "prompt_token_ids"),
        settings=("chunk_tokens", "stride", "logprobs"),
        stored_as=PERPLEXITY,
        wide_columns=("loglikelihood", "perplexity", "bits_per_byte"),
    ),
    ECHO: RequestKind(
        implementation="batchrun.runtime.kinds.generation:Echo",
        is_named=False,  # Only a batch line for /v1/completions gives it.
        inputs=("prompt", "prompt_token_ids"),
        settings=("system", "raw", "logprobs", "prompt_logprobs"),
        stored_as=GENERATION,
        wide_columns=("text", "truncated"),
    ),
}


def model_mismatch(needed: str | None, loaded: str | None) -> str:
    """Say why a request cannot be answered by the model. Each argument is a kind of encoder, or None for a decoder."""
    titles = {None: "a language model", EMBEDDING: "an embedding model", CLASSIFIER: "a classifier"}
    remedies = {
        None: "give another --model",
        EMBEDDING: f"give one as --model, such as {DEFAULT_ENCODER}",
        CLASSIFIER: "give one as --model",
    }
    remedy = remedies[needed]
    if loaded:
        remedy += f", or ask for what this one gives with `type: {loaded}`"
    return f"it needs {titles[needed]}, and the model is {titles[loaded]}; {remedy}"


def kind_named_by(value: object, first_format: float = math.inf) -> str | None:
    """Return the key of the kind that a `kind` or `type` selects, or None if the value is the user's own data.

    `first_format` is the format in which the job's output was begun.
    """
    if type(value) is not str:
        return None
    key = value.strip().lower().replace("-", "").replace("_", "")  # So log-likelihood is loglikelihood.
    kind = KINDS.get(key)
    return key if kind and kind.is_named and kind.first_format <= first_format else None


def kind_asked_by(fields: Mapping[str, Any]) -> RequestKind:
    """Return the kind of a raw record, even if the record is too malformed to be parsed into a query.

    Any record with `choices` gives "letter", since all the kinds with choices take the same inputs and settings.
    """
    if "kind" in fields:
        return KINDS[fields["kind"]]
    if "primitive" in fields:
        return KINDS["typed"]
    if "choices" in fields:
        return KINDS["letter"]
    return KINDS["generation"]
