"""The columns of the results."""

from datetime import UTC, datetime
from typing import Any

import msgspec
import pyarrow as pa

from batchrun.errors import RowError
from batchrun.requests import Outcome, Query, Request

FORMAT_VERSION = 3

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


def tap_path(fingerprint: str, name: str) -> str:
    """Relative to the output folder."""
    return f"_taps/{fingerprint[:16]}/{name[:2]}/{name}.safetensors"


def result_row(request: Request, outcome: Outcome, fingerprint: str, row_version: int) -> Row:
    if isinstance(outcome, RowError):
        row: Row = {"status": "error", "error_code": outcome.code.value, "error": outcome.describe(request.origin)}
    else:
        row = msgspec.structs.asdict(outcome) | {"status": "ok", "error_code": None}
        row["taps"] = outcome.taps and [tap_path(fingerprint, name) for name in outcome.taps]
    row.update(
        id=request.id,
        question_id=request.question_id,
        kind=request.kind,
        choices=request.query.choices if isinstance(request.query, Query) else None,
        metadata=request.metadata,
        request_hash=request.request_hash,
        fingerprint=fingerprint,
        created_at=datetime.now(UTC),
        row_version=row_version,
    )
    return row
