"""Turns a row of results into a line of OpenAI Batch output, in the form that vLLM writes."""

import base64
import json
from itertools import accumulate
from typing import Any

import numpy as np

from batchrun.core.errors import FAULT_CODES
from batchrun.core.kinds import EMBEDDING, LOGLIKELIHOOD, PERPLEXITY
from batchrun.core.requests import content_hash
from batchrun.io.schema import Row

_LIKELIHOOD_COLUMNS = ("loglikelihood", "is_greedy", "perplexity", "bits_per_byte", "tokens", "logprobs")
_TAG_LENGTH = 32  # The number of hexadecimal digits in the suffix of an id, as in chatcmpl-<tag>.


def output_line(row: Row, model: str) -> Row:
    """Return the line for one row. Its body has the form of the endpoint that the request named."""
    custom_id = row["id"]
    if row["question_id"] is not None:
        custom_id = f"{row['id']}/{row['question_id']}"
    # Every id in the line ends with this tag. It is a hash rather than random, so every export gives the same ids.
    tag = content_hash([custom_id, row["request_hash"], row["fingerprint"]])[:_TAG_LENGTH]
    if row["status"] == "ok":
        status_code = 200
        body = _body(row, model, tag)
        error = None
    else:
        # FAULT_CODES are failures of the machine or the model. Any other error is caused by the request.
        status_code = 500 if row["error_code"] in FAULT_CODES else 400
        body = None
        error = _error(row, status_code)
    return {
        "id": f"batchrun-{tag}",
        "custom_id": custom_id,
        "response": {"status_code": status_code, "request_id": f"batchrun-batch-{tag}", "body": body},
        "error": error,
    }


def _error(row: Row, status_code: int) -> Row:
    """Return the error in both layouts: OpenAI clients read the top-level keys, and vLLM clients the nested `error`."""
    return {
        "code": row["error_code"],
        "message": row["error"],
        "error": {"message": row["error"], "type": row["error_code"], "param": None, "code": status_code},
    }


def _body(row: Row, model: str, tag: str) -> Row:
    metadata = json.loads(row["metadata"])
    if row["kind"] == EMBEDDING:
        return _embeddings_body(row, model, is_base64=metadata.get("encoding_format") == "base64")
    if row["kind"] in (LOGLIKELIHOOD, PERPLEXITY):  # OpenAI has no such request, so the body is in our own terms.
        return {"object": row["kind"], "model": model} | {name: row[name] for name in _LIKELIHOOD_COLUMNS}
    url = metadata.get("url")
    if url == "/v1/responses":
        return _responses_body(row, model, tag)
    return _completion_body(row, model, tag, is_chat=url != "/v1/completions")


def _embeddings_body(row: Row, model: str, is_base64: bool) -> Row:
    """Return the body for /v1/embeddings."""
    items = []
    for index, vector in enumerate(row["embeddings"] or [row["embedding"]]):
        if is_base64:
            vector = base64.b64encode(np.array(vector, "<f4").tobytes()).decode()
        items.append({"object": "embedding", "index": index, "embedding": vector})
    usage = {"prompt_tokens": row["prompt_tokens"], "total_tokens": row["prompt_tokens"]}
    return {"object": "list", "data": items, "model": model, "usage": usage}


def _completion_body(row: Row, model: str, tag: str, is_chat: bool) -> Row:
    """Return the body for /v1/chat/completions if `is_chat`, and otherwise for /v1/completions."""
    samples = row["samples"] or [row]  # A row without `samples` holds its single sample in its own columns.
    reasonings = row["sample_reasonings"] or [row["reasoning"]] * len(samples)
    choices = []
    for index, (sample, reasoning) in enumerate(zip(samples, reasonings, strict=True)):
        choice = _choice(index, sample, reasoning, is_chat)
        choices.append(choice if is_chat else _with_prompt(choice, row))
    prompt_tokens = row["prompt_tokens"] // len(samples)  # The row counts the prompt once for each sample.
    if row["prompt_logprobs"]:
        prompt_tokens = len(row["prompt_logprobs"])
    body = {
        "id": f"chatcmpl-{tag}" if is_chat else f"cmpl-{tag}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(row["created_at"].timestamp()),
        "model": model,
        "system_fingerprint": row["fingerprint"],
        "choices": choices,
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": row["generated_tokens"],
            "total_tokens": prompt_tokens + row["generated_tokens"],
        },
    }
    if is_chat and row["prompt_logprobs"]:
        body["prompt_logprobs"] = _vllm_prompt_logprobs(row["prompt_logprobs"])
    return body


def _with_prompt(choice: Row, row: Row) -> Row:
    """Add to a completion's choice what was asked about its prompt: vLLM's `prompt_logprobs`, and OpenAI's `echo`."""
    prompt_tokens = row["prompt_logprobs"]
    if prompt_tokens:
        choice["prompt_logprobs"] = _vllm_prompt_logprobs(prompt_tokens)
    if row["prompt_text"] is None:
        return choice
    choice["text"] = row["prompt_text"] + choice["text"]
    generated = choice["logprobs"]
    if generated is None:
        return choice

    top_logprobs: list[Row | None] = [None]  # Nothing precedes the first token, so it has no probability.
    for token in prompt_tokens[1:]:
        top_logprobs.append({token["token"]: token["logprob"]} | _by_text(token["top_logprobs"]))
    texts = [token["token"] for token in prompt_tokens]
    prompt_end = len(row["prompt_text"])
    choice["logprobs"] = {
        "tokens": texts + generated["tokens"],
        "token_logprobs": [token["logprob"] for token in prompt_tokens] + generated["token_logprobs"],
        "top_logprobs": top_logprobs + generated["top_logprobs"],
        "text_offset": _offsets_in(row["prompt_text"], texts) + [prompt_end + at for at in generated["text_offset"]],
    }
    return choice


def _offsets_in(text: str, tokens: list[str]) -> list[int]:
    """Return where each token starts in the text. One that is not in it, such as BOS, takes up no characters."""
    offsets = []
    position = 0
    for token in tokens:
        # The tokens before this one may have held parts of a character, which they do not spell.
        while position < len(text) and not text[position].isascii() and "\ufffd" not in token:
            if text.startswith(token, position):
                break
            position += 1
        offsets.append(position)
        spelt = token.partition("\ufffd")[0]
        if text.startswith(spelt, position):
            position += len(spelt)
    return offsets


def _vllm_prompt_logprobs(prompt_tokens: list[Row]) -> list[Row | None]:
    """Return, for each token of a prompt, itself and the likeliest ones by their ids."""
    positions: list[Row | None] = [None]
    for token in prompt_tokens[1:]:
        ranked = [(token["rank"], token), *enumerate(token["top_logprobs"], 1)]
        by_id = {}
        for rank, candidate in ranked:
            by_id[str(candidate["token_id"])] = {
                "logprob": candidate["logprob"],
                "rank": rank,
                "decoded_token": candidate["token"],
            }
        positions.append(by_id)
    return positions


def _responses_body(row: Row, model: str, tag: str) -> Row:
    """Return the body for /v1/responses."""
    is_cut_short = row["finish_reason"] == "length"
    status = "incomplete" if is_cut_short else "completed"
    output: list[Row] = []
    if row["reasoning"]:
        reasoning = {"type": "reasoning_text", "text": row["reasoning"]}
        output.append({"id": f"rs_{tag}", "type": "reasoning", "summary": [], "content": [reasoning]})
    text = {"type": "output_text", "text": row["text"], "annotations": []}
    output.append({"id": f"msg_{tag}", "type": "message", "role": "assistant", "status": status, "content": [text]})
    return {
        "id": f"resp_{tag}",
        "object": "response",
        "created_at": int(row["created_at"].timestamp()),
        "model": model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut_short else None,
        "output": output,
        "parallel_tool_calls": False,
        "tool_choice": "none",
        "tools": [],
        "usage": {
            "input_tokens": row["prompt_tokens"],
            "output_tokens": row["generated_tokens"],
            "total_tokens": row["prompt_tokens"] + row["generated_tokens"],
            "input_tokens_details": {"cached_tokens": row["reused_tokens"], "cache_write_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 0},
        },
    }


def _choice(index: int, sample: Row, reasoning: str | None, is_chat: bool) -> Row:
    """Return one item of a completion's `choices`.

    A decision (a request that picks among options) generates no text, so its chosen option or its labels are used.
    """
    text = sample.get("choice") or sample["text"] or ", ".join(sample.get("labels") or [])
    choice: Row = {"index": index}
    if is_chat:
        choice["message"] = {"role": "assistant", "content": text}
        if reasoning is not None:
            choice["message"]["reasoning"] = reasoning
    else:
        choice["text"] = text
    choice["logprobs"] = _logprobs(sample, is_chat)
    choice["finish_reason"] = "length" if sample["finish_reason"] == "length" else "stop"
    choice["stop_reason"] = None
    return choice


def _logprobs(sample: Row, is_chat: bool) -> Row | None:
    if sample["logprobs"] is None:
        return None
    return _chat_logprobs(sample) if is_chat else _text_logprobs(sample)


def _chat_logprobs(sample: Row) -> Row:
    content = []
    for token, logprob, top_tokens in zip(sample["tokens"], sample["logprobs"], sample["top_logprobs"], strict=True):
        entry = _token_entry(token, logprob)
        entry["top_logprobs"] = [_token_entry(top["token"], top["logprob"]) for top in top_tokens]
        content.append(entry)
    return {"content": content}


def _token_entry(token: str, logprob: float) -> dict[str, Any]:
    # A token that holds only part of a UTF-8 character is stored as U+FFFD, so its original bytes are unknown.
    token_bytes = None if "\ufffd" in token else list(token.encode())
    return {"token": token, "logprob": logprob, "bytes": token_bytes}


def _text_logprobs(sample: Row) -> Row:
    token_ends = list(accumulate(map(len, sample["tokens"]), initial=0))
    return {
        "tokens": sample["tokens"],
        "token_logprobs": sample["logprobs"],
        "top_logprobs": list(map(_by_text, sample["top_logprobs"])),
        "text_offset": token_ends[:-1],
    }


def _by_text(top_tokens: list[Row]) -> dict[str, float]:
    """Map each token's text to its log-probability. If two have the same text, the likelier one is kept."""
    return {top["token"]: top["logprob"] for top in reversed(top_tokens)}
