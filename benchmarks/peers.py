"""Times one peer on files of rendered requests, named on standard input. Each one's time and answers go beside it.

It runs in the peer's own environment, so it imports nothing of batchrun's. Decoding is greedy.
"""

import argparse
import copy
import json
import os
import sys
import time
from collections import defaultdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

Rendered = dict[str, Any]
PADDED_BATCH = 32


def is_held_to_avx2() -> bool:
    return os.environ.get("ATEN_CPU_CAPABILITY") == "avx2"


def hide_avx512() -> None:
    """vLLM picks its build by asking the processor, and has no setting for it."""
    import torch

    torch.cpu._is_avx512_supported = torch.cpu._is_avx512_bf16_supported = lambda: False


class Vllm:
    """The offline engine with prefix caching, on all cores."""

    def __init__(self, model: str, dtype: str, compiled: bool) -> None:
        os.environ |= {
            "VLLM_CPU_OMP_THREADS_BIND": ",".join(str(core) for core in sorted(os.sched_getaffinity(0))),
            "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
            "VLLM_LOGGING_LEVEL": "ERROR",
            # It stays on loopback, and sends no statistics.
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
        }
        os.environ.setdefault("VLLM_CPU_KVCACHE_SPACE", "6")  # In GiB.
        import vllm

        self.version = vllm.__version__
        self._settings = vllm.SamplingParams
        self._engine = vllm.LLM(
            model, dtype=dtype, max_model_len=8192, enable_prefix_caching=True, enforce_eager=not compiled
        )

    def answer(self, requests: list[Rendered]) -> list[list[int]]:
        settings = [
            self._settings(temperature=0, max_tokens=each["max_tokens"], allowed_token_ids=each["choice_token_ids"])
            for each in requests
        ]
        prompts = [{"prompt_token_ids": each["prompt_token_ids"]} for each in requests]
        return [list(done.outputs[0].token_ids) for done in self._engine.generate(prompts, settings, use_tqdm=False)]


class Transformers:
    """A careful script: one prefill per document and a copy of its cache per question; sorted, padded batches else."""

    def __init__(self, model: str, dtype: str, device: str = "cpu", batch_size: int = PADDED_BATCH) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_grad_enabled(False)
        self.version = version("transformers")
        self._tensor = partial(torch.tensor, device=device)
        self._batch_size = batch_size
        self._mode = torch.inference_mode
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
        self._model.config.use_cache = self._model.generation_config.use_cache = True  # SmolLM3's files turn it off.
        self._eos = torch.tensor(self._model.generation_config.eos_token_id).flatten().tolist()

    def answer(self, requests: list[Rendered]) -> list[list[int]]:
        records, alike = defaultdict(list), defaultdict(list)
        for request in requests:
            records[request["id"]].append(request)
        with self._mode():
            for first, *others in records.values():
                if others:
                    self._answer_document([first, *others])
                else:
                    alike[first["choice_token_ids"] is None, first["max_tokens"]].append(first)
            for group in alike.values():
                group.sort(key=lambda request: len(request["prompt_token_ids"]))
                for start in range(0, len(group), self._batch_size):
                    self._answer_batch(group[start : start + self._batch_size])
        return [request["answer"] for request in requests]

    def _answer_document(self, questions: list[Rendered]) -> None:
        common = os.path.commonprefix([question["prompt_token_ids"][:-1] for question in questions])
        cache = self._model(self._tensor([common]), logits_to_keep=1).past_key_values
        for question in questions:
            self._answer_batch([question], copy.deepcopy(cache))

    def _answer_batch(self, batch: list[Rendered], cache: Any = None) -> None:
        prompts = [request["prompt_token_ids"] for request in batch]
        longest = max(len(prompt) for prompt in prompts)
        padded = self._tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts])
        ids, mask = padded.clamp(min=0), (padded >= 0).long()
        if batch[0]["choice_token_ids"]:
            new = slice(cache.get_seq_length() if cache else 0, None)
            positions = (mask.cumsum(1) - 1).clamp(min=0)
            output = self._model(
                ids[:, new], mask, positions[:, new], cache, use_cache=cache is not None, logits_to_keep=1
            )
            for request, logits in zip(batch, output.logits[:, -1], strict=True):
                letters = request["choice_token_ids"]
                request["answer"] = [letters[logits[letters].argmax()]]
            return
        written = self._model.generate(
            ids, attention_mask=mask, past_key_values=cache, max_new_tokens=batch[0]["max_tokens"], do_sample=False
        )
        for request, tokens in zip(batch, written[:, longest:].tolist(), strict=True):
            ends = [index + 1 for index, token in enumerate(tokens) if token in self._eos]
            request["answer"] = tokens[: min(ends, default=None)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["transformers", "vllm-eager", "vllm-compiled"])
    parser.add_argument("model")
    parser.add_argument("dtype")
    parser.add_argument("ready", type=Path, help="a file to create once the model is loaded")
    given = parser.parse_args()

    peer: Transformers | Vllm
    if given.peer == "transformers":
        peer = Transformers(given.model, given.dtype)
    else:
        peer = Vllm(given.model, given.dtype, compiled=given.peer == "vllm-compiled")
    peer.answer([{"id": "warm-up", "prompt_token_ids": [9] * 8, "max_tokens": 4, "choice_token_ids": None}])
    given.ready.touch()
    for path in map(Path, map(str.strip, sys.stdin)):
        requests = [json.loads(line) for line in path.read_bytes().splitlines()]
        started = time.perf_counter()
        answers = peer.answer(requests)
        timing = {"run_s": time.perf_counter() - started, "version": peer.version, "answers": answers}
        (unfinished := path.with_suffix(".tmp")).write_text(json.dumps(timing))
        unfinished.replace(path.with_suffix(f".{given.peer}.json"))


if __name__ in ("__main__", "__mp_main__") and is_held_to_avx2():  # vLLM's own processes run this file as the latter.
    hide_avx512()
if __name__ == "__main__":
    main()
