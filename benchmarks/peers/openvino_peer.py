"""Runs OpenVINO GenAI as a peer."""

import os
from itertools import count
from typing import Any

from benchmarks.peers import CACHE_GIB, CORES, NO_DEADLINE, CutOff, Rendered, group_by_record, is_past

_BLOCK_TOKENS = 32  # OpenVINO shares a prefix in whole blocks of this size.


class OpenVino:
    """Runs OpenVINO GenAI with continuous batching and prefix caching.

    It cannot restrict a decision to the options' letters, so the answer is the likeliest token of the whole vocabulary.
    """

    def __init__(self, model: str, dtype: str) -> None:
        import openvino_genai as genai

        self.version = genai.__version__
        self._model = model
        self._properties: dict[str, Any] = {"INFERENCE_NUM_THREADS": CORES}
        # For int8, keep OpenVINO's defaults, which quantise the activations and the KV cache too.
        if dtype != "int8":
            precision = {"bfloat16": "bf16", "float32": "f32"}[dtype]
            self._properties["INFERENCE_PRECISION_HINT"] = precision
            self._properties["KV_CACHE_PRECISION"] = precision
        self._request_numbers = count()
        self._pipeline = self._new_pipeline()

    def _new_pipeline(self) -> Any:
        import openvino_genai as genai

        scheduling = genai.SchedulerConfig()
        scheduling.cache_size = CACHE_GIB
        scheduling.enable_prefix_caching = True
        scheduling.max_num_batched_tokens = 1024
        return genai.ContinuousBatchingPipeline(self._model, scheduling, "CPU", self._properties)

    def forget(self) -> None:
        del self._pipeline  # A pipeline cannot empty its cache. Two of them might not fit in memory.
        self._pipeline = self._new_pipeline()

    def answer(self, requests: list[Rendered], deadline: float = NO_DEADLINE) -> list[list[int]]:
        # A request can reuse only the cache blocks that exist when it is added. So the prefix of all requests is
        # computed first, and then each document.
        self._cache_prefixes([requests], deadline)
        self._cache_prefixes(group_by_record(requests), deadline)
        return self._answer_together(requests, deadline)

    def _cache_prefixes(self, groups: list[list[Rendered]], deadline: float) -> None:
        """Compute the whole blocks that each group's prompts have in common."""
        prefixes = []
        for group in groups:
            prefix = os.path.commonprefix([request["prompt_token_ids"] for request in group])
            length = len(prefix) // _BLOCK_TOKENS * _BLOCK_TOKENS
            if len(group) > 1 and length:
                prefixes.append({"prompt_token_ids": prefix[:length], "max_tokens": 1})
        self._answer_together(prefixes, deadline)

    def _answer_together(self, requests: list[Rendered], deadline: float) -> list[list[int]]:
        handles = [self._add(request) for request in requests]
        while self._pipeline.has_non_finished_requests():
            if is_past(deadline):
                raise CutOff  # `forget` drops the requests with the pipeline.
            self._pipeline.step()
        return [list(handle.read_all()[0].generated_ids) for handle in handles]

    def _add(self, request: Rendered) -> Any:
        import numpy as np
        import openvino_genai as genai
        from openvino import Tensor

        config = self._pipeline.get_config()
        config.max_new_tokens = request["max_tokens"]
        config.do_sample = False
        if request.get("json_schema"):
            config.structured_output_config = genai.StructuredOutputConfig(json_schema=request["json_schema"])
        prompt = Tensor(np.array([request["prompt_token_ids"]], np.int64))
        return self._pipeline.add_request(next(self._request_numbers), prompt, config)
