"""The table of the kinds of request, which the parser, the engines and the exports all consult. It needs no torch.

To add a kind, give it an entry in `KINDS` and write its class in `runtime/kinds/`. A new column of the results also
needs a line in `io/schema.py`, and a field of `Answer` in `core/requests.py`.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from batchrun.core.settings.table import options_in

if TYPE_CHECKING:
    from batchrun.core.requests import Query

# What the results' `kind` column says for the usual kinds.
GENERATION = "generation"
DECISION = "decision"

# The fields of a record that give the model something to read.
INPUT_FIELDS = ("prompt", "messages", "prompt_token_ids", "document", "document_path", "question", "choices")


@dataclass(frozen=True, kw_only=True)
class RequestKind:
    """All that is to be known of a kind of request without a model."""

    # The class that makes its prompts and its answer, as "module:Class". Only an engine imports it.
    implementation: str
    # Whether a record asks for it by its key in the table, as in {"kind": "logprob"}. The other kinds follow from a
    # record's fields: see `kind_asked_by` and `kind_of`.
    is_named: bool = True
    # The INPUT_FIELDS that it takes. A record that names the kind and has any other is an error row.
    inputs: Collection[str]
    # The settings that have an effect on it. No other reaches its queries or their hashes.
    settings: Collection[str] = ()
    # What the results' `kind` column says.
    stored_as: str
    # Whether its answer is generated token by token. Otherwise it is read from the model's output for its prompts.
    generates: bool = False
    # Its columns in the wide table: columns of the results, or those that `results/wide_cells.py` derives from them.
    wide_columns: tuple[str, ...]
    # The further ones that it has with `--long chunks`.
    wide_chunk_columns: tuple[str, ...] = ()

    @property
    def is_decision(self) -> bool:
        """Whether its answer is a probability for each of the request's choices."""
        return self.stored_as == DECISION


def settings_for(group: str) -> frozenset[str]:
    """Return the names of the settings that are declared to apply to "generation", "decision" or "typed"."""
    return frozenset(option.name for option in options_in("request", "states") if group in option.kinds)


def _decision(implementation: str, label_column: str = "label") -> RequestKind:
    """Return the entry of a kind that a record asks for by having `choices`."""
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
        implementation="batchrun.runtime.kinds.generation:Writing",
        is_named=False,
        inputs=("prompt", "messages", "prompt_token_ids", "document", "document_path", "question"),
        settings=settings_for("generation"),
        stored_as=GENERATION,
        generates=True,
        wide_columns=("text", "truncated"),
        wide_chunk_columns=("texts",),
    ),
    # These three are the values of the setting `scoring`.
    "letter": _decision("batchrun.runtime.kinds.letters:Letters"),
    "name": _decision("batchrun.runtime.kinds.names:Names"),
    "text": _decision("batchrun.runtime.kinds.text:OptionTexts"),
    "multi_label": _decision("batchrun.runtime.kinds.letters:MultiLabel", label_column="labels"),
    "typed": RequestKind(
        implementation="batchrun.runtime.kinds.typed:Typed",
        is_named=False,
        inputs=(),  # It has fields of its own: see `manifests/shapes/typed.py`.
        settings=settings_for("typed"),
        stored_as=DECISION,
        wide_columns=("label", "confidence"),
    ),
}


def names_a_kind(value: object) -> bool:
    """Return whether this value of a record's `kind` field asks for a kind. Any other is the user's own data."""
    return type(value) is str and value in KINDS and KINDS[value].is_named


def kind_asked_by(fields: Mapping[str, Any]) -> RequestKind:
    """Return the kind that a record's fields ask for, even if they are too faulty to become a query.

    "letter" stands for all the kinds with `choices`, which take the same inputs and settings.
    """
    if "kind" in fields:
        return KINDS[fields["kind"]]
    if "primitive" in fields:
        return KINDS["typed"]
    if "choices" in fields:
        return KINDS["letter"]
    return KINDS["generation"]


def kind_of(query: "Query") -> str:
    """Return the key of a query's entry in KINDS."""
    if query.named_kind:
        return query.named_kind
    if not query.choices:
        return "generation"
    if query.primitive:
        return "typed"
    if query.question_type == "multi_label":
        return "multi_label"
    return query.settings.scoring
