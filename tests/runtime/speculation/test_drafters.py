"""Tests the drafters of speculative decoding, which propose tokens for the "target" model to verify.

A faulty drafter still gives the right output, because verification rejects its tokens. So each test either compares
the drafter's probabilities with a slow reference, or checks that enough of its tokens are accepted. A slow reference
takes the real tokens so far and the draft tokens after them, and returns the logits of the next token.

MTP stands for multi-token prediction. A "hybrid" model mixes kinds of layer, such as recurrent and attention layers.
"""

import json
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import batchrun
from batchrun.core.errors import Refusal
from batchrun.runtime.scheduling.tree import ROOT
from batchrun.runtime.speculation.draft import Draft
from tests.runtime.models.test_owners_code import engine_in, save_quazimoto
from tests.support.cases import slow_after
from tests.support.command import run_command
from tests.support.engines import Reference
from tests.support.models import SHAPE, VOCABULARY, prose, save_model

HIDDEN = SHAPE["hidden_size"]
NUM_HEADS = 3  # The number of MTP or Medusa heads. Each drafts one position further ahead than the one before.
REQUESTS = [
    {"id": 0, "document": prose(0, 12), "question": prose(0, 2), "max_tokens": 12},
    {"id": 1, "document": prose(0, 12), "question": prose(1, 2), "max_tokens": 12},
    {"id": "short", "prompt_token_ids": [9], "max_tokens": 8},
    # The tokens that this pattern forces are fed several at once, and the drafter has to catch up with them.
    {"id": "forced", "prompt": prose(2, 3), "regex": "([a-z]{4} the rent is due ){3}", "max_tokens": 80},
]


class Offer(NamedTuple):
    """A token that a drafter offered."""

    real_tokens: list[int]  # The prompt and the tokens generated so far.
    draft_tokens: list[int]  # The draft tokens between `real_tokens` and this token.
    token: int
    probability: float


def random_weight(*shape):
    return 0.17 * torch.randn(shape)


def watched_run(model, monkeypatch, **options):
    """Run REQUESTS with speculation, and check that it changes no token. Return the rows and the drafter's offers."""
    engine = batchrun.Engine(model, precision="fp32", draft_tokens=5, **options)
    drafter = engine._session.engine.speculator.drafter
    original_fill = drafter.fill
    original_offer = Draft.offer
    real_tokens_by_draft = {}  # The keys are `id(draft)`.
    offers = []

    def watched_fill(drafts):
        for branch, draft in drafts.items():
            real_tokens_by_draft[id(draft)] = branch.prompt.token_ids + branch.generation.token_ids
        original_fill(drafts)

    def watched_offer(draft, parent, token, probability):
        draft_tokens = []
        ancestor = parent
        while ancestor != ROOT:
            draft_tokens.insert(0, draft.nodes[ancestor].token)
            ancestor = draft.nodes[ancestor].parent
        offers.append(Offer(real_tokens_by_draft[id(draft)], draft_tokens, token, probability))
        return original_offer(draft, parent, token, probability)

    drafter.fill = watched_fill
    with monkeypatch.context() as patch:
        patch.setattr(Draft, "offer", watched_offer)
        rows = engine.run(REQUESTS)
    plain_rows = batchrun.Engine(model, precision="fp32").run(REQUESTS)
    assert [row["token_ids"] for row in rows] == [row["token_ids"] for row in plain_rows]
    return rows, offers


def assert_probabilities_match(offers, slow_logits):
    """Compare the first few offers, and about 40 spread over the rest, with the slow reference."""
    assert len(offers) > 200
    assert any(offer.draft_tokens for offer in offers)
    for offer in offers[:3] + offers[:: len(offers) // 40]:
        with torch.no_grad():
            expected = slow_logits(offer.real_tokens, offer.draft_tokens).softmax(0)[offer.token].item()
        assert offer.probability == pytest.approx(expected, rel=2e-3, abs=1e-7)


def final_states_before_newest(target, real_tokens):
    """Return the target's final hidden states [tokens - 1, hidden] for all tokens but the newest.

    The newest token was sampled from the last of these states, and has not been through the model yet.
    """
    return target.model(torch.tensor([real_tokens[:-1]])).last_hidden_state[0]


def test_ngram_continues_the_latest_longest_match(tiny_model, monkeypatch):
    _, offers = watched_run(tiny_model, monkeypatch, speculate="ngram")
    assert offers
    for offer in offers:
        if offer.draft_tokens:
            continue
        tokens = offer.real_tokens
        matches = []
        for length in (1, 2, 3, 4):
            for end in range(length, len(tokens)):
                if tokens[end - length : end] == tokens[-length:]:
                    matches.append((length, end))
        _, best_end = max(matches)  # The longest match wins, and then the latest.
        assert offer.token == tokens[best_end]


def test_mtp_heads_draft_as_their_formula_says(tiny_model, tmp_path, monkeypatch):
    torch.manual_seed(0)
    target = Reference(tiny_model).model
    tensors = {f"mtp_heads.{head}.proj.weight": random_weight(HIDDEN, HIDDEN) for head in range(NUM_HEADS)}
    heads_file = tmp_path / "heads.safetensors"
    save_file(tensors, heads_file)

    def slow_logits(real_tokens, draft_tokens):
        state = final_states_before_newest(target, real_tokens)[-1]
        head = len(draft_tokens)
        return target.lm_head(state + tensors[f"mtp_heads.{head}.proj.weight"] @ state)

    _, offers = watched_run(tiny_model, monkeypatch, speculate="mtp", draft=heads_file)
    assert_probabilities_match(offers, slow_logits)


@pytest.mark.parametrize("holds_whole_model", [False, True])
def test_medusa_heads_draft_as_their_formula_says(tiny_model, holds_whole_model, tmp_path, monkeypatch):
    torch.manual_seed(0)
    target = Reference(tiny_model).model
    root = "medusa_head." if holds_whole_model else ""
    num_blocks = 2
    block_names = [f"{root}{head}.{block}.linear" for head in range(NUM_HEADS) for block in range(num_blocks)]
    tensors = {f"{name}.weight": random_weight(HIDDEN, HIDDEN) for name in block_names}
    tensors |= {f"{name}.bias": random_weight(HIDDEN) for name in block_names}
    if holds_whole_model:
        tensors["lm_head.weight"] = random_weight(1)  # This stands in for the model's own weights, which are ignored.
    else:
        tensors |= {f"{head}.{num_blocks}.weight": random_weight(VOCABULARY, HIDDEN) for head in range(NUM_HEADS)}
    torch.save(tensors, tmp_path / "medusa_lm_head.pt")

    def slow_logits(real_tokens, draft_tokens):
        state = final_states_before_newest(target, real_tokens)[-1]
        head = len(draft_tokens)
        for block in range(num_blocks):
            name = f"{root}{head}.{block}.linear"
            state = state + F.silu(tensors[f"{name}.weight"] @ state + tensors[f"{name}.bias"])
        if holds_whole_model:
            return target.lm_head(state)
        return tensors[f"{head}.{num_blocks}.weight"] @ state

    _, offers = watched_run(tiny_model, monkeypatch, speculate="medusa", draft=tmp_path)
    assert_probabilities_match(offers, slow_logits)


def test_the_built_in_mtp_layer_of_qwen3_5_matches_a_transformers_layer(tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", "qwen3_5_text")
    target = Reference(model).model
    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    one_layer_model = save_model(tmp_path / "layer", "qwen3_5_text", seed=1, **one_layer)
    mtp_layer = Reference(one_layer_model).model.model

    mtp_tensors = {f"mtp.{name}": tensor for name, tensor in mtp_layer.state_dict().items() if "embed" not in name}
    mtp_tensors["mtp.pre_fc_norm_embedding.weight"] = random_weight(HIDDEN)
    mtp_tensors["mtp.pre_fc_norm_hidden.weight"] = random_weight(HIDDEN)
    mtp_tensors["mtp.fc.weight"] = random_weight(HIDDEN, 2 * HIDDEN)
    model_tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    save_file(model_tensors | mtp_tensors, model / "model.safetensors")

    def norm(states, name):
        # Qwen3.5 stores a norm's weight as an offset from 1.
        return F.rms_norm(states, (HIDDEN,), 1 + mtp_tensors[f"mtp.{name}.weight"], 1e-6)

    def slow_logits(real_tokens, draft_tokens):
        states = final_states_before_newest(target, real_tokens)
        for depth in range(len(draft_tokens) + 1):
            # The hidden state of token t is paired with the embedding of token t + 1.
            embeddings = target.model.embed_tokens(torch.tensor(real_tokens[1:] + draft_tokens[:depth]))
            joined = torch.cat([norm(embeddings, "pre_fc_norm_embedding"), norm(states, "pre_fc_norm_hidden")], 1)
            fused = joined @ mtp_tensors["mtp.fc.weight"].T
            last_state = mtp_layer(inputs_embeds=fused[None]).last_hidden_state[0, -1]
            states = torch.cat([states, last_state[None]])
        return target.lm_head(last_state)

    _, offers = watched_run(model, monkeypatch, speculate="mtp")
    assert_probabilities_match(offers, slow_logits)


@pytest.fixture
def catching_up_takes_several_passes(monkeypatch):
    """Make a draft model read the tokens that it has not yet seen only 7 at a time."""
    monkeypatch.setattr("batchrun.runtime.speculation.growth._CATCH_UP_TOKENS", 7)


@pytest.mark.usefixtures("catching_up_takes_several_passes")
def test_a_draft_model_drafts_as_it_would_alone(tiny_model, tmp_path, monkeypatch):
    save_model(tmp_path, "qwen3", seed=1, num_hidden_layers=1, head_dim=16, vocab_size=VOCABULARY)
    draft_model = Reference(tmp_path)

    def slow_logits(real_tokens, draft_tokens):
        return draft_model.logits(real_tokens + draft_tokens)

    _, offers = watched_run(tiny_model, monkeypatch, speculate="draft", draft=tmp_path)
    assert_probabilities_match(offers, slow_logits)


@pytest.mark.usefixtures("catching_up_takes_several_passes")
def test_a_model_accepts_its_own_drafts(tiny_model, monkeypatch):
    rows, _ = watched_run(tiny_model, monkeypatch, speculate="draft", draft=tiny_model)
    free_rows = [row for row in rows if row["id"] != "forced"]  # A drafter does not follow a request's pattern.
    for row in free_rows:
        # Expect at least one accepted token per pass, not counting the prefill and the last pass.
        assert row["accepted_tokens"] >= row["forward_passes"] - 2


EAGLE_HEAD_DIM = 16
EAGLE_VOCABULARY = 200  # An EAGLE-3 draft network predicts only a subset of the target's vocabulary.


def eagle_shapes(in_speculators_format, options):
    """Return the tensor shapes of an EAGLE-3 draft network, as two dicts: its decoder layer's, and all the others."""
    layer_shapes = {
        "self_attn.q_proj": (64, 2 * HIDDEN),
        "self_attn.k_proj": (32, 2 * HIDDEN),
        "self_attn.v_proj": (32, 2 * HIDDEN),
        "self_attn.o_proj": (HIDDEN, 64),
        "mlp.gate_proj": (80, HIDDEN),
        "mlp.up_proj": (80, HIDDEN),
        "mlp.down_proj": (HIDDEN, 80),
        "input_layernorm": (HIDDEN,),
        "hidden_norm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
    }
    other_shapes = {"fc": (HIDDEN, 3 * HIDDEN), "norm": (HIDDEN,), "lm_head": (EAGLE_VOCABULARY, HIDDEN)}
    if in_speculators_format:
        layer_shapes["self_attn.q_norm"] = (EAGLE_HEAD_DIM,)
        layer_shapes["self_attn.k_norm"] = (EAGLE_HEAD_DIM,)
        other_shapes["embed_tokens"] = (VOCABULARY, HIDDEN)
    if options.get("norm_before_fc"):
        other_shapes["input_norm"] = (3 * HIDDEN,)
    if options.get("fc_norm"):
        other_shapes |= {f"fc_norm.{tap}": (HIDDEN,) for tap in range(3)}
    return layer_shapes, other_shapes


def save_eagle(folder, in_speculators_format, **options):
    """Save a random EAGLE-3 draft network, and return its weights by module name.

    `in_speculators_format` selects the file layout of the `speculators` library, rather than that of EAGLE's authors.
    """
    torch.manual_seed(0)
    layer_shapes, other_shapes = eagle_shapes(in_speculators_format, options)
    layer_prefix = "layers.0" if in_speculators_format else "midlayer"
    weights = {}
    stored = {}
    for name, shape in (layer_shapes | other_shapes).items():
        weights[name] = random_weight(*shape)
        if "norm" in name:
            weights[name] += 1
        module = f"{layer_prefix}.{name}" if name in layer_shapes else name
        stored[f"{module}.weight"] = weights[name]
    # "d2t" (draft to target) maps between the vocabularies: draft token i is target token i + d2t[i].
    weights["d2t"] = 2 * torch.arange(EAGLE_VOCABULARY) + 1
    stored["d2t"] = weights["d2t"]

    layer_config = {
        "model_type": "qwen3" if in_speculators_format else "llama",
        "hidden_size": HIDDEN,
        "intermediate_size": 80,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": EAGLE_HEAD_DIM,
        "vocab_size": VOCABULARY,
        "rms_norm_eps": 1e-5,
    }
    if in_speculators_format:
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": layer_config | {"rope_theta": 500.0}}
        save_file(stored, folder / "model.safetensors")
    else:
        config = layer_config | {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}
        torch.save(stored, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": EAGLE_VOCABULARY} | options))
    return weights


class SlowEagle:
    """A reference implementation of EAGLE-3 for one sequence, without a KV cache."""

    def __init__(self, target, weights, options, rope_theta):
        self.target = target
        self.weights = weights
        self.options = options
        self.rope_theta = rope_theta

    def logits(self, real_tokens, draft_tokens):
        features = self._fused_taps(real_tokens[:-1])
        for depth in range(len(draft_tokens) + 1):
            output = self._layer(features, next_tokens=real_tokens[1:] + draft_tokens[:depth])[-1]
            next_feature = self._norm(output, "norm") if self.options.get("norm_output") else output
            features = torch.cat([features, next_feature[None]])

        token_ids = torch.arange(EAGLE_VOCABULARY) + self.weights["d2t"]
        logits = torch.full((VOCABULARY,), -torch.inf)
        logits[token_ids] = self._linear(self._norm(output, "norm"), "lm_head")
        return logits

    def _fused_taps(self, token_ids):
        """Project the inputs of three of the target's layers (the "taps") to one feature vector for each token."""
        layer_inputs = self.target(torch.tensor([token_ids]), output_hidden_states=True).hidden_states
        # The default is [2, n // 2, n - 3], and the target has n = 8 layers.
        layers = self.options.get("eagle_aux_hidden_state_layer_ids", [2, 4, 5])
        taps = [self._norm(layer_inputs[layer][0], f"fc_norm.{tap}") for tap, layer in enumerate(layers)]
        return self._linear(self._norm(torch.cat(taps, 1), "input_norm"), "fc")

    def _layer(self, features, next_tokens):
        """Run the decoder layer on the whole sequence, pairing each position's features with the next token."""
        embeddings = self.weights.get("embed_tokens", self.target.model.embed_tokens.weight)[next_tokens]
        normed_features = self._norm(features, "hidden_norm")
        joined = torch.cat([self._norm(embeddings, "input_layernorm"), normed_features], 1)
        residual = normed_features if self.options.get("norm_before_residual") else features
        residual = residual + self._attention(joined)

        normed = self._norm(residual, "post_attention_layernorm")
        gated = F.silu(self._linear(normed, "mlp.gate_proj")) * self._linear(normed, "mlp.up_proj")
        return residual + self._linear(gated, "mlp.down_proj")

    def _attention(self, inputs):
        def heads_of(name):  # [heads, positions, head dim]
            return self._linear(inputs, name).view(len(inputs), -1, EAGLE_HEAD_DIM).transpose(0, 1)

        queries = self._rotate(self._norm(heads_of("self_attn.q_proj"), "self_attn.q_norm"))
        keys = self._rotate(self._norm(heads_of("self_attn.k_proj"), "self_attn.k_norm"))
        values = heads_of("self_attn.v_proj")
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        return self._linear(attended.transpose(0, 1).flatten(1), "self_attn.o_proj")

    def _rotate(self, heads):
        """Apply RoPE, with a head's two halves as real and imaginary parts."""
        half = EAGLE_HEAD_DIM // 2
        positions = torch.arange(heads.shape[1])
        angles = positions[:, None] / self.rope_theta ** (torch.arange(half) / half)
        rotated = torch.complex(heads[..., :half], heads[..., half:]) * torch.polar(torch.ones(1), angles)
        return torch.cat([rotated.real, rotated.imag], -1)

    def _linear(self, states, name):
        return states @ self.weights[name].T

    def _norm(self, states, name):
        """Apply the norm of that name, if this draft has one."""
        if name not in self.weights:
            return states
        weight = self.weights[name]
        return F.rms_norm(states, weight.shape, weight, 1e-5)


@pytest.mark.parametrize(
    ("in_speculators_format", "options"),
    [
        (False, {}),
        (True, {"eagle_aux_hidden_state_layer_ids": [3, 1, 5], "norm_before_residual": True, "norm_before_fc": True}),
        (True, {"fc_norm": True, "norm_output": True}),
    ],
)
def test_eagle_drafts_match_a_slow_reference(in_speculators_format, options, tmp_path, monkeypatch):
    model = save_model(tmp_path / "target", num_hidden_layers=8)
    weights = save_eagle(tmp_path, in_speculators_format, **options)
    slow_eagle = SlowEagle(Reference(model).model, weights, options, rope_theta=500 if in_speculators_format else 10000)

    _, offers = watched_run(model, monkeypatch, speculate="eagle3", draft=tmp_path)
    assert_probabilities_match(offers, slow_eagle.logits)


def test_a_quazimoto_model_drafts_with_its_own_mtp_heads(tmp_path):
    network = save_quazimoto(tmp_path)
    # With tiny embeddings the model soon repeats one token. An all-zero MTP head predicts just such a repeat.
    network.embedding.weight *= 0.01
    tensors = dict(network.state_dict())
    for name in tensors:
        if "mtp" in name:
            tensors[name] = torch.zeros_like(tensors[name])
    save_quazimoto(tmp_path, model=tensors)

    requests = [{"prompt": "the", "max_tokens": 20}]
    (plain,) = engine_in(tmp_path).run(requests)
    (speculated,) = engine_in(tmp_path, speculate="mtp", draft_tokens=2).run(requests)
    assert speculated["token_ids"] == plain["token_ids"]
    assert speculated["accepted_tokens"] >= 8


def test_a_hybrid_quazimoto_model_cannot_speculate(tmp_path):
    save_quazimoto(tmp_path, is_hybrid=True)
    with pytest.raises(Refusal, match="cannot be wound back"):
        engine_in(tmp_path, speculate="mtp")


def test_unusable_speculation_settings_are_refused(tiny_model, hybrid_model, tmp_path):
    other_model = save_model(tmp_path / "other", tokenizer="pieces")
    save_eagle(tmp_path, in_speculators_format=False)
    cases = [
        (hybrid_model, {"speculate": "ngram"}, "both recurrent layers and an early exit"),
        (tiny_model, {"speculate": "ngram", "kv_stats": "x"}, "pruned cache"),
        (tiny_model, {"speculate": "mtp"}, "needs --draft"),
        (tiny_model, {"draft": other_model}, "needs --speculate"),
        (tiny_model, {"speculate": "draft", "draft": other_model}, "the same tokenizer"),
        (tiny_model, {"speculate": "medusa", "draft": other_model}, "no Medusa heads"),
        (tiny_model, {"speculate": "eagle3", "draft": tmp_path}, "has 2 layers"),
    ]
    for model, options, message in cases:
        with pytest.raises(Refusal, match=message):
            batchrun.Engine(model, **options)


def patterned_requests(numbers):
    """Return requests whose regex forces a repetitive output, so that heads can learn it even on a random model.

    They ask for log-probabilities, since otherwise the forced tokens are fed at once and nothing is left to draft.
    """
    return [{"id": number, "prompt": prose(number, 4), "regex": "(the rent ){9}", "logprobs": 0} for number in numbers]


@pytest.mark.parametrize("kind", slow_after(1, ["mtp", "medusa"]))
@pytest.mark.slow
def test_heads_trained_on_a_jobs_results_are_accepted_on_other_prompts(job, kind, tmp_path, warm_workers):
    training_requests = patterned_requests(range(40))
    new_requests = patterned_requests(range(40, 43))
    heads = tmp_path / "heads.safetensors"
    trace = tmp_path / "trace.jsonl"

    job.write(training_requests)
    batchrun.run(job.manifest, model=job.model, precision="fp32")
    training_flags = ["--output", job.output, "--to", heads, "--kind", kind, "--epochs", 15, "--json"]
    training = run_command("train-heads", *training_flags)
    assert json.loads(training.stdout)["held_out_accuracy"][0] > 0.3

    job.write(training_requests + new_requests)
    speculation_flags = ["--speculate", kind, "--draft", heads, "--draft-tokens", 8, "--speculation-trace", trace]
    summary = job.run(*speculation_flags, "--max-batch", 2)
    assert summary["computed"] == 3
    assert summary["accepted_tokens"] > 0.4 * summary["generated_tokens"]
    stored_rows = job.rows()
    for plain_row in batchrun.Engine(job.model, precision="fp32").run(new_requests):
        assert stored_rows[plain_row["id"], None]["token_ids"] == plain_row["token_ids"]

    traced_drafts = [json.loads(line) for line in trace.read_text().splitlines()]
    assert sum(draft["accepted"] for draft in traced_drafts) == summary["accepted_tokens"]
    assert sum(len(draft["drafts"]) for draft in traced_drafts) == summary["drafted_tokens"]
