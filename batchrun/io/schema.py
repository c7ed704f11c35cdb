"""The columns of the results."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec
import pyarrow as pa

from batchrun.core.errors import RowError
from batchrun.core.requests import Answer, Outcome, Query, Request

FORMAT_VERSION = 4

_GENERATED = {
    "tokens": pa.list_(pa.string()),
    "logprobs": pa.list_(pa.float32()),
    "top_logprobs": pa.list_(
        pa.list_(pa.struct({"token_id": pa.int32(), "token": pa.string(), "logprob": pa.float32()}))
    ),
}
_SAMPLE = {"text": pa.string(), "token_ids": pa.list_(pa.int32()), "finish_reason": pa.string(), **_GENERATED}

SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "question_id": pa.string(),
        "kind": pa.string(),
        "status": pa.string(),
        "error_code": pa.string(),
        "error": pa.string(),
        "text": pa.string(),
        "token_ids": pa.list_(pa.int32()),
        "finish_reason": pa.string(),
        "choice": pa.string(),
        "choice_index": pa.int32(),
        "choices": pa.list_(pa.string()),
        "probabilities": pa.list_(pa.float64()),
        "logits": pa.list_(pa.float32()),
        "mass": pa.float64(),
        "top_is_letter": pa.bool_(),
        "projection": pa.string(),
        "calibrated": pa.bool_(),
        "type": pa.string(),
        "yes_probability": pa.float64(),
        "evidence": pa.list_(
            pa.struct({"start": pa.int32(), "end": pa.int32(), "text": pa.string(), "score": pa.float64()})
        ),
        "taps": pa.list_(pa.string()),
        "effort": pa.string(),
        "prompt_tokens": pa.int32(),
        "reused_tokens": pa.int32(),
        "generated_tokens": pa.int32(),
        "executed_layers": pa.int32(),
        "execution": pa.string(),
        "metadata": pa.string(),
        "request_hash": pa.string(),
        "fingerprint": pa.string(),
        "created_at": pa.timestamp("us", "UTC"),
        "row_version": pa.int32(),
        "scoring": pa.string(),
        "scores": pa.list_(pa.float64()),
        "normalized_scores": pa.list_(pa.float64()),
        "rotation_probabilities": pa.list_(pa.list_(pa.float64())),
        "agreement": pa.float64(),
        "labels": pa.list_(pa.string()),
        "expected_value": pa.float64(),
        **_GENERATED,
        "samples": pa.list_(pa.struct(_SAMPLE)),
        "sanitized_logits": pa.int64(),
        "drafted_tokens": pa.int32(),
        "accepted_tokens": pa.int32(),
        "forward_passes": pa.int32(),
        "read_characters": pa.int32(),
        "document_characters": pa.int32(),
        "chunks": pa.list_(
            pa.struct({"start": pa.int32(), "end": pa.int32(), "probabilities": pa.list_(pa.float64())})
        ),
        "deciding_chunk": pa.int32(),
        "texts": pa.list_(pa.string()),
        "reasoning": pa.string(),
        "sample_reasonings": pa.list_(pa.string()),
    }
)
# A later format only adds columns at the end.
EARLIER_SCHEMAS = [
    pa.schema(list(SCHEMA)[: SCHEMA.get_field_index(last) + 1]) for last in ("row_version", "forward_passes")
]

Row = dict[str, Any]
_NO_ANSWER = (None,) * len(Answer.__struct_fields__)


def tap_path(fingerprint: str, name: str) -> str:
    """Relative to the output folder."""
    return f"_taps/{fingerprint[:16]}/{name[:2]}/{name}.safetensors"


class Result(msgspec.Struct, gc=False):
    """A row to be stored."""

    request: Request
    outcome: Outcome
    fingerprint: str
    row_version: int

    @property
    def error(self) -> str | None:
        return self.outcome.describe(self.request.origin) if isinstance(self.outcome, RowError) else None


def result_columns(results: list[Result]) -> dict[str, Sequence[Any]]:
    """Every column of SCHEMA, in its order."""
    requests, outcomes = [each.request for each in results], [each.outcome for each in results]
    values = (_NO_ANSWER if isinstance(each, RowError) else msgspec.structs.astuple(each) for each in outcomes)
    columns: dict[str, Sequence[Any]] = dict(zip(Answer.__struct_fields__, zip(*values, strict=True), strict=True))
    codes = [each.code.value if isinstance(each, RowError) else None for each in outcomes]
    if any(columns["taps"]):
        pairs = zip(results, columns["taps"], strict=True)
        columns["taps"] = [taps and [tap_path(each.fingerprint, name) for name in taps] for each, taps in pairs]
    columns |= {
        "id": [each.id for each in requests],
        "question_id": [each.question_id for each in requests],
        "kind": [each.kind for each in requests],
        "status": ["error" if code else "ok" for code in codes],
        "error_code": codes,
        "error": [each.error for each in results] if any(codes) else codes,
        "choices": [each.query.choices if isinstance(each.query, Query) else None for each in requests],
        "metadata": [each.metadata for each in requests],
        "request_hash": [each.request_hash for each in requests],
        "fingerprint": [each.fingerprint for each in results],
        "created_at": [datetime.now(UTC)] * len(results),
        "row_version": [each.row_version for each in results],
    }
    return {name: columns[name] for name in SCHEMA.names}


def result_table(results: list[Result]) -> pa.Table:
    def array(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
        # Many columns hold one value. An equal number could be another zero, or a list hold one.
        is_alike = (
            values[0] is values[-1]
            and not isinstance(values[0], float | list)
            and values.count(values[0]) == len(values)
        )
        return pa.repeat(pa.scalar(values[0], kind), len(values)) if is_alike else pa.array(values, kind)

    return pa.table(list(map(array, result_columns(results).values(), SCHEMA.types)), SCHEMA)
