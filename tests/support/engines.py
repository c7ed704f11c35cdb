"""Loads batchrun's engine inside a test's process, and compares its answers with those of transformers.

A query with choices is a "decision": the options get letters, and the answer is read from those letters' logits. Any
other query is a "generation".
"""

from dataclasses import fields

import pytest
import torch
from transformers import AutoModelForCausalLM

from batchrun.checkpoints.checkpoint import find_checkpoint
from batchrun.checkpoints.gguf_file import find_gguf
from batchrun.core.requests import Query
from batchrun.core.settings.table import EngineOptions, Settings
from batchrun.runtime.kinds import render
from batchrun.runtime.load_config import LoadConfig
from batchrun.runtime.loading import load_engine
from batchrun.runtime.models.config import read_config
from batchrun.runtime.prompts.renderer import Renderer
from tests.support.models import prose

_EOS = 2  # This is the end-of-sequence token id of the tiny test models.


def load_config_of(folder, precision="fp32", **options):
    """Return the LoadConfig for a model folder or a GGUF file.

    Options that are fields of EngineOptions go there, and the rest are passed to LoadConfig.
    """
    engine_options = {field.name: options.pop(field.name) for field in fields(EngineOptions) if field.name in options}
    # EngineOptions holds the draft model's name, whereas LoadConfig needs its resolved checkpoint.
    if engine_options.get("draft"):
        options["draft"] = find_checkpoint(engine_options["draft"], revision=None)
    if str(folder).endswith(".gguf"):
        checkpoint = find_gguf(str(folder), revision=None, tokenizer=None)
    else:
        checkpoint = find_checkpoint(str(folder), revision=None)
    return LoadConfig(checkpoint, precision, EngineOptions(**engine_options), **options)


def engine_of(folder, precision="fp32", device="cpu", **options):
    """Load an engine that prints its notices. `device` may name several devices, as in "cpu:1,cpu:2"."""
    options.setdefault("cache_bytes", 200_000_000)
    options.setdefault("speculate", "none")  # The default drafts go by the clock, so steps could not be counted.
    devices = [torch.device(name) for name in device.split(",")]
    return load_engine(load_config_of(folder, precision, **options), devices, print)


def renderer_of(folder, **options):
    """Return the renderer that turns queries into this model's prompts, without loading any weights."""
    load_config = load_config_of(folder, **options)
    return Renderer(load_config, read_config(load_config.checkpoint))


def answer_all(engine, queries, order=None):
    """Run the queries to completion, and return their answers or errors in the order of `queries`.

    `order` is an optional list of indices into `queries`, which sets the order in which they are submitted.
    """
    for number in order or range(len(queries)):
        key = (str(number), None)  # The row's id and its question id.
        engine.submit(number, key, queries[number])
    outcomes = {}
    while not engine.is_idle:
        outcomes.update(engine.step())
    return [outcomes[number] for number in range(len(queries))]


def ask(prompt, **settings):
    """Return a generation's query. The keywords are fields of `Settings`."""
    return Query(Settings(**settings), prompt=prompt)


def mixed_queries(documents=2, questions=4, words=90, **settings):
    """Return decisions and generations, with and without a shared document."""
    generation_settings = Settings(max_tokens=8, **settings)
    queries = [Query(generation_settings, prompt=prose(seed, 3 + 9 * seed)) for seed in range(3)]
    for seed in range(documents):
        document = prose(100 + seed, words + 17 * seed)
        queries.append(Query(generation_settings, document=document, question=prose(seed, 5)))
        for index in range(questions):
            choices = [prose(index + option, 2) for option in range(2 + index % 4)]
            queries.append(Query(Settings(), document=document, question=prose(index, 4 + index), choices=choices))
    return queries


class Reference:
    """A transformers model that gives the expected answers. It runs each prompt in full, with no batching."""

    def __init__(self, folder, dtype=torch.float32):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        # transformers' default attention implementation ignores logit soft-capping, but the eager one applies it.
        if getattr(self.model.config, "attn_logit_softcapping", None):
            self.model.set_attn_implementation("eager")

    @torch.inference_mode()
    def logits(self, token_ids):
        """Return the logits of the token that follows `token_ids`."""
        output = self.model(torch.tensor([token_ids]), use_cache=False, logits_to_keep=1)
        return output.logits[0, -1].float()

    def probabilities(self, prompt):
        """Return the probability of each of a decision's options."""
        return self.logits(prompt.token_ids)[prompt.choice_token_ids].softmax(0)

    def slow_greedy(self, prompt):
        """Generate greedily by calling `logits` for each token. Subclasses that override `logits` need this."""
        written = []
        while len(written) < prompt.max_tokens and _EOS not in written:
            written.append(self.logits(prompt.token_ids + written).argmax().item())
        return written

    def greedy(self, prompt):
        ids = torch.tensor([prompt.token_ids])
        written = self.model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=prompt.max_tokens, do_sample=False
        )
        return written[0, ids.shape[1] :].tolist()


class RememberingReference(Reference):
    """A reference that caches its results, for a test that compares several engines with it."""

    def __init__(self, folder):
        super().__init__(folder)
        self._results = {}

    def logits(self, token_ids):
        return self._cached(tuple(token_ids), super().logits, token_ids)

    def greedy(self, prompt):
        return self._cached((tuple(prompt.token_ids), prompt.max_tokens), super().greedy, prompt)

    def _cached(self, key, compute, argument):
        if key not in self._results:
            self._results[key] = compute(argument)
        return self._results[key]


def assert_matches_transformers(engine, reference, queries):
    """Check the decisions and the greedy generations of an engine against a reference, and return its answers."""
    answers = answer_all(engine, queries)
    for query, answer in zip(queries, answers, strict=True):
        prompt = render(engine.renderer, query)[0]
        if query.choices:
            logits = reference.logits(prompt.token_ids)
            letters = prompt.choice_token_ids
            assert answer.probabilities == pytest.approx(logits[letters].softmax(0).tolist(), abs=1e-3)
            assert answer.logits == pytest.approx(logits[letters].tolist(), abs=1e-3)
            assert answer.mass == pytest.approx(logits.softmax(0)[letters].sum().item(), rel=1e-3)
            assert answer.top_is_letter == (logits.argmax().item() in letters)
            assert answer.choice == query.choices[logits[letters].argmax()]
        else:
            assert answer.token_ids == reference.greedy(prompt)
    return answers
