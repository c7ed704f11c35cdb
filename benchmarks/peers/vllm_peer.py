"""Runs vLLM as a peer."""

import os
from itertools import count
from typing import Any

from benchmarks.peers import CACHE_GIB, NO_DEADLINE, CutOff, Rendered, is_past


def hide_avx512() -> None:
    """Make torch report that the processor lacks AVX-512. vLLM picks its kernels from that, and has no override."""
    import torch

    torch.cpu._is_avx512_supported = lambda: False
    torch.cpu._is_avx512_bf16_supported = lambda: False


def vllm_variables() -> dict[str, str]:
    """Return the environment variables with which vLLM runs as a peer."""
    return {
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(str(core) for core in sorted(os.sched_getaffinity(0))),
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "VLLM_CPU_KVCACHE_SPACE": str(CACHE_GIB),
        "VLLM_LOGGING_LEVEL": "ERROR",
        # Listen only on the loopback interface, and send no usage statistics.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
    }


class Vllm:
    """vLLM's offline engine with prefix caching, on all cores.

    It is stepped as `LLM.generate` steps it, so that it can be cut off without being loaded and compiled again.
    """

    def __init__(self, model: str, dtype: str, compiled: bool) -> None:
        os.environ |= vllm_variables()
        import vllm

        self.version = vllm.__version__
        self._llm = vllm.LLM(
            model,
            dtype=dtype,
            max_model_len=8192,
            enable_prefix_caching=True,
            enforce_eager=not compiled,
            # Otherwise a model may indent its JSON, and so write more tokens than it does under batchrun.
            structured_outputs_config={"backend": "xgrammar", "disable_any_whitespace": True},
        )
        self._request_numbers = count()

    def answer(self, requests: list[Rendered], deadline: float = NO_DEADLINE) -> list[list[int]]:
        engine = self._llm.llm_engine
        request_ids = [str(next(self._request_numbers)) for _ in requests]
        for request_id, request in zip(request_ids, requests, strict=True):
            engine.add_request(request_id, {"prompt_token_ids": request["prompt_token_ids"]}, _settings_of(request))

        answers = {}
        while engine.has_unfinished_requests():
            if is_past(deadline):
                engine.abort_request(request_ids)
                self.forget()  # This also waits for the step that is running.
                raise CutOff
            for result in engine.step():
                answers[result.request_id] = list(result.outputs[0].token_ids)
        return [answers[request_id] for request_id in request_ids]

    def forget(self) -> None:
        if not self._llm.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("vLLM did not empty its prefix cache")


def _settings_of(request: Rendered) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    schema = request.get("json_schema")
    return SamplingParams(
        temperature=0,
        max_tokens=request["max_tokens"],
        allowed_token_ids=request["choice_token_ids"],
        structured_outputs=StructuredOutputsParams(json=schema) if schema else None,
        output_kind=RequestOutputKind.FINAL_ONLY,
    )
