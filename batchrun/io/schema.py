"""The columns of the results, and the version of their format."""

from typing import Any

import pyarrow as pa

FORMAT_VERSION = 7

_TOP_TOKEN = pa.struct({"token_id": pa.int32(), "token": pa.string(), "logprob": pa.float32()})
# The fields that a generation fills when `logprobs` is requested, both in its row and in each of its samples.
_LOGPROB_FIELDS = {
    "tokens": pa.list_(pa.string()),
    "logprobs": pa.list_(pa.float32()),
    "top_logprobs": pa.list_(pa.list_(_TOP_TOKEN)),
}
_PROMPT_TOKEN = pa.struct([*_TOP_TOKEN, ("rank", pa.int32()), ("top_logprobs", pa.list_(_TOP_TOKEN))])
_SAMPLE = {"text": pa.string(), "token_ids": pa.list_(pa.int32()), "finish_reason": pa.string(), **_LOGPROB_FIELDS}
_EVIDENCE_SPAN = pa.struct({"start": pa.int32(), "end": pa.int32(), "text": pa.string(), "score": pa.float64()})
_CHUNK = pa.struct({"start": pa.int32(), "end": pa.int32(), "probabilities": pa.list_(pa.float64())})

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
        "evidence": pa.list_(_EVIDENCE_SPAN),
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
        **_LOGPROB_FIELDS,
        "samples": pa.list_(pa.struct(_SAMPLE)),
        "sanitized_logits": pa.int64(),
        "drafted_tokens": pa.int32(),
        "accepted_tokens": pa.int32(),
        "forward_passes": pa.int32(),
        "read_characters": pa.int32(),
        "document_characters": pa.int32(),
        "chunks": pa.list_(_CHUNK),
        "deciding_chunk": pa.int32(),
        "texts": pa.list_(pa.string()),
        "reasoning": pa.string(),
        "sample_reasonings": pa.list_(pa.string()),
        "embedding": pa.list_(pa.float32()),
        "embeddings": pa.list_(pa.list_(pa.float32())),
        "score": pa.float64(),
        "strategy": pa.string(),
        "review_reason": pa.string(),
        "student": pa.string(),
        "loglikelihood": pa.float64(),
        "is_greedy": pa.bool_(),
        "scored_tokens": pa.int32(),
        "scored_bytes": pa.int32(),
        "perplexity": pa.float64(),
        "bits_per_byte": pa.float64(),
        "prompt_text": pa.string(),
        "prompt_logprobs": pa.list_(_PROMPT_TOKEN),
    }
)


def _schema_up_to(last_column: str) -> pa.Schema:
    return pa.schema(list(SCHEMA)[: SCHEMA.get_field_index(last_column) + 1])


# The schemas that stored files may have. New columns are only ever appended, and are read as null from older files.
EARLIER_SCHEMAS = [
    _schema_up_to("row_version"),  # Format 1.
    _schema_up_to("forward_passes"),  # Format 2.
    _schema_up_to("sample_reasonings"),  # Formats 3 and 4.
    _schema_up_to("review_reason"),  # Format 5.
    _schema_up_to("student"),  # Format 6.
]

Row = dict[str, Any]


def tap_path(fingerprint: str, name: str) -> str:
    """Return the path of a "tap" (a file of saved hidden states), relative to the output folder.

    `fingerprint` is the hash of the model, software and hardware that computed the states.
    """
    return f"_taps/{fingerprint[:16]}/{name[:2]}/{name}.safetensors"
