"""A stand-in for vLLM's backend, with vLLM's limits and with logits from transformers.

It lets tests run batchrun's side of --engine vllm where vLLM is not installed. A "call" is one request to vLLM, and
its "name" is its request id.
"""

import math

import llguidance
import torch

from batchrun.runtime.engines.vllm.calls import Output
from batchrun.runtime.engines.vllm.engine import VllmEngine
from batchrun.runtime.models.config import read_config
from tests.support.engines import Reference, load_config_of

BLOCK_TOKENS = 16  # The prefix cache holds only whole blocks.
MAX_CHOSEN_TOKENS = 128  # vLLM accepts at most this number of ids in `logprob_token_ids`.


def engine_on_stand_in(model):
    """Return batchrun's vLLM engine for a model's folder, with the stand-in as its backend."""
    return VllmEngine(load_config_of(model, engine="vllm"), StandIn(model))


def _only_at_the_end(outputs):
    """Yield None for each step until the last, and then one output with all the steps' tokens."""
    steps = []
    for output in outputs:
        steps.append(output)
        if not output.is_finished:
            yield None
            continue
        yield steps[0]._replace(
            token_ids=[token for step in steps for token in step.token_ids],
            logprobs=[logprobs for step in steps for logprobs in step.logprobs],
            is_finished=True,
        )


class StandIn:
    """Decodes greedily, and computes each whole sequence again at every step."""

    max_batch = 8

    def __init__(self, folder):
        self.config = read_config(load_config_of(folder).checkpoint, for_own_networks=False)
        self.numerics = {}
        self.max_length = self.config.max_length
        self.model = Reference(folder).model
        self.tokenizer = llguidance.LLTokenizer(str(folder / "tokenizer.json"), eos_token=2)
        self.running = {}  # This maps each call's name to its settings and the generator of its outputs.
        self.cached_prefixes = set()
        self.added = []  # The settings of every call so far.

    def add(self, name, token_ids, settings, is_watched):
        if len(settings.get("logprob_token_ids", [])) > MAX_CHOSEN_TOKENS or len(token_ids) >= self.max_length:
            raise ValueError("too many")
        self.added.append(dict(settings))
        outputs = self._outputs(name, token_ids, dict(settings))
        self.running[name] = (settings, outputs if is_watched else _only_at_the_end(outputs))

    def abort(self, names):
        for name in names:
            del self.running[name]

    def step(self):
        batch = list(self.running.values())[: self.max_batch]
        wants_top_logprobs = any(settings.get("logprobs") for settings, _ in batch)
        wants_specific_logprobs = any("logprob_token_ids" in settings for settings, _ in batch)
        assert not (wants_top_logprobs and wants_specific_logprobs), "vLLM cannot give both in one batch"
        outputs = [next(generator) for _, generator in batch]
        outputs = [output for output in outputs if output is not None]
        self.abort([output.name for output in outputs if output.is_finished])
        return outputs

    def choose(self, scores, prompt, written, settings, matcher):
        """Apply the logit biases, the penalties and the grammar to `scores` in place, and return the likeliest token.

        `written` holds the tokens generated so far, and `matcher` is the grammar's state, or None without a grammar.
        """
        for token, bias in (settings.get("logit_bias") or {}).items():
            scores[token] += bias
        seen = list({*prompt, *written})
        penalty = settings.get("repetition_penalty", 1)
        scores[seen] = torch.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        for token in set(written):
            scores[token] -= settings["presence_penalty"] + settings["frequency_penalty"] * written.count(token)
        if matcher:
            is_allowed = torch.tensor(list(matcher.compute_logit_bias())) != 0
            scores[: len(is_allowed)][~is_allowed] = -math.inf
            scores[len(is_allowed) :] = -math.inf  # The model's vocabulary can be larger than the tokenizer's.
            matcher.consume_token(int(scores.argmax()))
        return int(scores.argmax())

    def _use_cache(self, prompt, settings):
        """Put the prompt's blocks into the prefix cache, and return how many of its tokens were there before."""
        # The range stops short of the whole prompt, because its last token must always be computed.
        prefixes = [tuple(prompt[:end]) for end in range(BLOCK_TOKENS, len(prompt), BLOCK_TOKENS)]
        num_cached = BLOCK_TOKENS * sum(prefix in self.cached_prefixes for prefix in prefixes)
        self.cached_prefixes.update(prefixes)
        return 0 if settings.get("skip_reading_prefix_cache") else num_cached

    def _outputs(self, name, prompt, settings):
        """Yield a call's output for each step."""
        num_cached = self._use_cache(prompt, settings)
        matcher = None
        if settings.get("grammar"):
            matcher = llguidance.LLMatcher(self.tokenizer, llguidance.grammar_from("grammar", settings["grammar"]))
        written = []
        while True:
            with torch.no_grad():
                logits = self.model(torch.tensor([prompt + written])).logits[0]
            logprobs = logits.log_softmax(-1)
            token = self.choose(logits[-1].clone(), prompt, written, settings, matcher)
            written.append(token)

            likeliest = logprobs[-1].topk(settings.get("logprobs") or 0).indices.tolist()
            reported = [token, *(settings.get("logprob_token_ids") or likeliest)]
            prompt_logprobs, prompt_ranks = _prompt_logprobs(prompt, logprobs, num_cached, settings)
            yield Output(
                name=name,
                token_ids=[token],
                logprobs=[{candidate: logprobs[-1, candidate].item() for candidate in reported}],
                prompt_logprobs=prompt_logprobs,
                prompt_ranks=prompt_ranks,
                num_cached=num_cached,
                is_finished=len(written) == settings["max_tokens"] or token in settings.get("stop_token_ids", ()),
            )


def _prompt_logprobs(prompt, logprobs, num_cached, settings):
    """Return {token: log-probability} and {token: rank} for each prompt token after the first, and the likeliest.

    As in vLLM, the values at cached positions are invalid. Here they are 0.
    """
    by_position = []
    ranks = []
    if "prompt_logprobs" not in settings:
        return by_position, ranks
    for position, token in enumerate(prompt[1:]):
        row = logprobs[position] * (position >= num_cached)
        reported = [token, *row.topk(settings["prompt_logprobs"]).indices.tolist()]
        by_position.append({candidate: row[candidate].item() for candidate in reported})
        ranks.append({candidate: int((row >= row[candidate]).sum()) for candidate in reported})
    return by_position, ranks
