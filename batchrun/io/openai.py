"""A row as a line of OpenAI Batch output, in the form that vLLM writes."""

import json
from itertools import accumulate
from typing import Any

from batchrun.core.errors import FAULT_CODES
from batchrun.core.requests import content_hash
from batchrun.io.schema import Row


def output_line(row: Row, model: str) -> Row:
    custom_id = row["id"] if row["question_id"] is None else f"{row['id']}/{row['question_id']}"
    tag = content_hash([custom_id, row["request_hash"], row["fingerprint"]])[:32]
    response: Row = {"status_code": 200, "request_id": f"batchrun-batch-{tag}", "body": None}
    line = {"id": f"batchrun-{tag}", "custom_id": custom_id, "response": response, "error": None}
    if row["status"] != "ok":
        response["status_code"] = code = 500 if row["error_code"] in FAULT_CODES else 400
        # vLLM's readers look inside `error.error`, and OpenAI's at `error` itself.
        inner = {"message": row["error"], "type": row["error_code"], "param": None, "code": code}
        return line | {"error": {"code": row["error_code"], "message": row["error"], "error": inner}}
    if json.loads(row["metadata"]).get("url") == "/v1/responses":
        response["body"] = _response(row, model, tag)
        return line
    is_chat, samples = json.loads(row["metadata"]).get("url") != "/v1/completions", row["samples"] or [row]
    thoughts = row["sample_reasonings"] or [row["reasoning"]] * len(samples)
    samples = [sample | {"reasoning": thought} for sample, thought in zip(samples, thoughts, strict=True)]
    read, written = row["prompt_tokens"] // len(samples), row["generated_tokens"]
    response["body"] = {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{tag}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(row["created_at"].timestamp()),
        "model": model,
        "system_fingerprint": row["fingerprint"],
        "choices": [_choice(index, sample, is_chat) for index, sample in enumerate(samples)],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }
    return line


def _response(row: Row, model: str, tag: str) -> Row:
    is_cut, read, written = row["finish_reason"] == "length", row["prompt_tokens"], row["generated_tokens"]
    status, content = (
        "incomplete" if is_cut else "completed",
        {"type": "output_text", "text": row["text"], "annotations": []},
    )
    thought = {"type": "reasoning_text", "text": row["reasoning"]}
    usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    usage |= {"input_tokens_details": {"cached_tokens": row["reused_tokens"], "cache_write_tokens": 0}}
    return {
        **{"id": f"resp_{tag}", "object": "response", "created_at": int(row["created_at"].timestamp()), "model": model},
        **{"status": status, "error": None, "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None},
        "output": [
            *[{"id": f"rs_{tag}", "type": "reasoning", "summary": [], "content": [thought]}] * bool(row["reasoning"]),
            {"id": f"msg_{tag}", "type": "message", "role": "assistant", "status": status, "content": [content]},
        ],
        **{"parallel_tool_calls": False, "tool_choice": "none", "tools": []},
        "usage": usage | {"output_tokens_details": {"reasoning_tokens": 0}},
    }


def _choice(index: int, sample: Row, is_chat: bool) -> Row:
    text = sample.get("choice") or sample["text"] or ", ".join(sample.get("labels") or [])
    thought = {} if sample["reasoning"] is None else {"reasoning": sample["reasoning"]}
    content = {"message": {"role": "assistant", "content": text} | thought} if is_chat else {"text": text}
    logprobs = None if sample["logprobs"] is None else _chat_logprobs(sample) if is_chat else _text_logprobs(sample)
    reason = "length" if sample["finish_reason"] == "length" else "stop"
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": reason, "stop_reason": None}


def _chat_logprobs(sample: Row) -> Row:
    def entry(token: str, logprob: float) -> dict[str, Any]:
        return {"token": token, "logprob": logprob, "bytes": None if "\ufffd" in token else list(token.encode())}

    columns = zip(sample["tokens"], sample["logprobs"], sample["top_logprobs"], strict=True)
    return {
        "content": [
            entry(token, logprob) | {"top_logprobs": [entry(each["token"], each["logprob"]) for each in top]}
            for token, logprob, top in columns
        ]
    }


def _text_logprobs(sample: Row) -> Row:
    return {
        "tokens": sample["tokens"],
        "token_logprobs": sample["logprobs"],
        "top_logprobs": [{each["token"]: each["logprob"] for each in reversed(top)} for top in sample["top_logprobs"]],
        "text_offset": [0, *accumulate(map(len, sample["tokens"][:-1]))],
    }
