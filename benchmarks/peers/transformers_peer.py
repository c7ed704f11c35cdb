"""Runs transformers as a peer."""

import copy
import os
from collections import defaultdict
from functools import partial
from importlib.metadata import version
from typing import Any

from benchmarks.peers import NO_DEADLINE, CutOff, Rendered, group_by_record, is_past

_BATCH_SIZE = 32


class Transformers:
    """Runs plain transformers, with the optimisations that a careful user would write by hand.

    It prefills a document once, and copies its KV cache for each question. Other requests run in padded batches, sorted
    by length. It cannot follow a JSON schema.
    """

    def __init__(self, model: str, dtype: str, device: str = "cpu", batch_size: int = _BATCH_SIZE) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_grad_enabled(False)
        self.version = version("transformers")
        self._tensor = partial(torch.tensor, device=device)
        self._batch_size = batch_size
        self._model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
        # Enable the KV cache explicitly, because SmolLM3's config files turn it off.
        self._model.config.use_cache = True
        self._model.generation_config.use_cache = True
        # `eos_token_id` is either one id or a list of ids. Make it a list in both cases.
        self._eos_token_ids = torch.tensor(self._model.generation_config.eos_token_id).flatten().tolist()
        self._deadline = NO_DEADLINE
        self._model.register_forward_pre_hook(self._check_deadline)

    def _check_deadline(self, *_: object) -> None:
        if is_past(self._deadline):
            raise CutOff

    def forget(self) -> None:
        """Do nothing, since no KV cache outlives a call of `answer`."""

    def answer(self, requests: list[Rendered], deadline: float = NO_DEADLINE) -> list[list[int]]:
        import torch

        self._deadline = deadline
        batchable = defaultdict(list)
        with torch.inference_mode():
            for record in group_by_record(requests):
                if len(record) > 1:
                    self._answer_document(record)
                else:
                    (request,) = record
                    is_generation = request["choice_token_ids"] is None
                    batchable[is_generation, request["max_tokens"]].append(request)
            for group in batchable.values():
                group.sort(key=lambda request: len(request["prompt_token_ids"]))
                for start in range(0, len(group), self._batch_size):
                    self._answer_batch(group[start : start + self._batch_size])
        return [request["answer"] for request in requests]

    def _answer_document(self, questions: list[Rendered]) -> None:
        # Leave each prompt's last token out of the shared prefix, because the question needs that token's logits.
        prefix = os.path.commonprefix([question["prompt_token_ids"][:-1] for question in questions])
        kv_cache = self._model(self._tensor([prefix]), logits_to_keep=1).past_key_values
        for question in questions:
            self._answer_batch([question], copy.deepcopy(kv_cache))

    def _answer_batch(self, batch: list[Rendered], kv_cache: Any = None) -> None:
        """Run the requests as a left-padded batch, and set each one's "answer". `kv_cache` may hold a prefix."""
        prompts = [request["prompt_token_ids"] for request in batch]
        longest = max(len(prompt) for prompt in prompts)
        # -1 marks the padding. It becomes token 0 in the input, and is masked out of attention.
        padded = self._tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts])
        token_ids = padded.clamp(min=0)  # [batch, longest]
        attention_mask = (padded >= 0).long()
        if batch[0]["choice_token_ids"]:
            self._decide(batch, token_ids, attention_mask, kv_cache)
        else:
            self._generate(batch, token_ids, attention_mask, kv_cache)

    def _decide(self, batch: list[Rendered], token_ids: Any, attention_mask: Any, kv_cache: Any) -> None:
        """Answer each decision with its likeliest letter, from a single forward pass."""
        num_cached = kv_cache.get_seq_length() if kv_cache else 0
        positions = (attention_mask.cumsum(1) - 1).clamp(min=0)  # Each row counts from its first real token.
        output = self._model(
            input_ids=token_ids[:, num_cached:],
            attention_mask=attention_mask,
            position_ids=positions[:, num_cached:],
            past_key_values=kv_cache,
            use_cache=kv_cache is not None,
            logits_to_keep=1,
        )
        for request, logits in zip(batch, output.logits[:, -1], strict=True):
            letter_ids = request["choice_token_ids"]
            request["answer"] = [letter_ids[logits[letter_ids].argmax()]]

    def _generate(self, batch: list[Rendered], token_ids: Any, attention_mask: Any, kv_cache: Any) -> None:
        sequences = self._model.generate(
            token_ids,
            attention_mask=attention_mask,
            past_key_values=kv_cache,
            max_new_tokens=batch[0]["max_tokens"],
            do_sample=False,
        )
        prompt_length = token_ids.shape[1]
        for request, new_tokens in zip(batch, sequences[:, prompt_length:].tolist(), strict=True):
            request["answer"] = self._without_padding(new_tokens)

    def _without_padding(self, tokens: list[int]) -> list[int]:
        """Return the tokens up to and including the first EOS."""
        for index, token in enumerate(tokens):
            if token in self._eos_token_ids:
                return tokens[: index + 1]
        return tokens
