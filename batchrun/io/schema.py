"""The columns of the results."""

from datetime import UTC, datetime
from typing import Any

import msgspec
import pyarrow as pa

from batchrun.errors import RowError
from batchrun.requests import Outcome, Query, Request

FORMAT_VERSION = 1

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
    }
)

Row = dict[str, Any]


def result_row(request: Request, outcome: Outcome, fingerprint: str, row_version: int) -> Row:
    if isinstance(outcome, RowError):
        row: Row = {"status": "error", "error_code": outcome.code.value, "error": outcome.describe(request.origin)}
    else:
        row = msgspec.structs.asdict(outcome) | {"status": "ok", "error_code": None}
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
