"""Verifying hides a drafter's mistakes, so each one's guesses are compared with a slow version, or must be accepted."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import batchrun
from batchrun.core.errors import Refusal
from batchrun.runtime.scheduling.tree import ROOT
from batchrun.runtime.speculation.draft import Draft
from tests.runtime.models.test_owners_code import engine_in, save_quazimoto
from tests.support.cases import quick
from tests.support.command import run_command
from tests.support.engines import Stock
from tests.support.models import SHAPE, VOCABULARY, prose, save_model

HIDDEN = SHAPE["hidden_size"]
REQUESTS = [{"id": n, "document": prose(0, 12), "question": prose(n, 2), "max_tokens": 12} for n in range(2)]
REQUESTS.append({"id": "short", "prompt_token_ids": [9], "max_tokens": 8})


def random(*shape):
    return 0.17 * torch.randn(shape)


def watched_run(model, monkeypatch, **options):
    """The rows, which must be plain greedy's, and each offer: the tokens before it, its token and its claim."""
    engine, offers, offer = batchrun.Engine(model, precision="fp32", draft_tokens=5, **options), [], Draft.offer
    drafter, owners = engine._session.engine.speculator.drafter, {}
    fill = drafter.fill

    def filling(drafts):
        owners.update(
            {id(draft): branch.prompt.token_ids + branch.generation.token_ids for branch, draft in drafts.items()}
        )
        fill(drafts)

    def offering(draft, parent, token, claim):
        path, node = [], parent
        while node != ROOT:
            path, node = [draft.nodes[node].token, *path], draft.nodes[node].parent
        offers.append((owners[id(draft)], path, token, claim))
        return offer(draft, parent, token, claim)

    drafter.fill = filling
    with monkeypatch.context() as patch:
        patch.setattr(Draft, "offer", offering)
        rows = engine.run(REQUESTS)
    plain = batchrun.Engine(model, precision="fp32").run(REQUESTS)
    assert [row["token_ids"] for row in rows] == [row["token_ids"] for row in plain]
    return rows, offers


def assert_claims(offers, slow_logits):
    assert len(offers) > 200 and max(len(path) for _, path, _, _ in offers) >= 1
    for known, path, token, claim in offers[:3] + offers[:: len(offers) // 40]:
        with torch.no_grad():
            assert claim == pytest.approx(slow_logits(known, path).softmax(0)[token].item(), rel=2e-3, abs=1e-7)


def test_ngram_continues_the_latest_longest_match(tiny_model, monkeypatch):
    _, offers = watched_run(tiny_model, monkeypatch, speculate="ngram")
    assert offers
    for known, _, token, _ in (each for each in offers if not each[1]):
        matches = [(n, at) for n in (1, 2, 3, 4) for at in range(n, len(known)) if known[at - n : at] == known[-n:]]
        assert token == known[max(matches)[1]]


@pytest.mark.parametrize("layout", ["mtp", "medusa", "medusa_head."])
def test_heads_guess_as_their_formulas_say(tiny_model, layout, tmp_path, monkeypatch):
    torch.manual_seed(0)
    stock, root = Stock(tiny_model).model, layout * ("." in layout)
    if layout == "mtp":
        tensors = {f"mtp_heads.{k}.proj.weight": random(HIDDEN, HIDDEN) for k in range(3)}
        save_file(tensors, draft := tmp_path / "heads.safetensors")
    else:
        tensors = {f"{root}{k}.{m}.linear.weight": random(HIDDEN, HIDDEN) for k in range(3) for m in range(2)}
        tensors |= {name.replace("weight", "bias"): random(HIDDEN) for name in tensors}
        tensors |= (
            {"lm_head.weight": random(1)} if root else {f"{k}.2.weight": random(VOCABULARY, HIDDEN) for k in range(3)}
        )
        torch.save(tensors, (draft := tmp_path) / "medusa_lm_head.pt")

    def slow_logits(known, path):
        state, k = stock.model(torch.tensor([known[:-1]])).last_hidden_state[0, -1], len(path)
        if layout == "mtp":
            return stock.lm_head(state + tensors[f"mtp_heads.{k}.proj.weight"] @ state)
        for name in (f"{root}{k}.{m}.linear" for m in range(2)):
            state = state + F.silu(tensors[f"{name}.weight"] @ state + tensors[f"{name}.bias"])
        return stock.lm_head(state) if root else tensors[f"{k}.2.weight"] @ state

    assert_claims(
        watched_run(tiny_model, monkeypatch, speculate=layout.removesuffix("_head."), draft=draft)[1], slow_logits
    )


def test_a_hybrids_own_mtp_layer_guesses_as_a_stock_layer_on_shifted_rows(tmp_path, monkeypatch):
    model, shape = (
        save_model(tmp_path / "model", "qwen3_5_text"),
        {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
    )
    stock, layer = (
        Stock(model).model,
        Stock(save_model(tmp_path / "layer", "qwen3_5_text", seed=1, **shape)).model.model,
    )
    own = {f"mtp.{name}": each for name, each in layer.state_dict().items() if "embed" not in name}
    own |= {f"mtp.pre_fc_norm_{name}.weight": random(HIDDEN) for name in ("embedding", "hidden")}
    own["mtp.fc.weight"] = random(HIDDEN, 2 * HIDDEN)
    weights = {name: each.clone() for name, each in load_file(model / "model.safetensors").items()}
    save_file(weights | own, model / "model.safetensors")

    def slow_logits(known, path):
        states = stock.model(torch.tensor([known[:-1]])).last_hidden_state[0]
        for count in range(len(path) + 1):
            halves = {"embedding": stock.model.embed_tokens(torch.tensor(known[1:] + path[:count])), "hidden": states}
            normed = [
                F.rms_norm(x, (HIDDEN,), 1 + own[f"mtp.pre_fc_norm_{name}.weight"], 1e-6) for name, x in halves.items()
            ]
            last = layer(inputs_embeds=(torch.cat(normed, 1) @ own["mtp.fc.weight"].T)[None]).last_hidden_state[0, -1]
            states = torch.cat([states, last[None]])
        return stock.lm_head(last)

    assert_claims(watched_run(model, monkeypatch, speculate="mtp")[1], slow_logits)


def test_a_draft_model_guesses_as_it_would_alone(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr("batchrun.runtime.speculation.growth._CATCH_UP_TOKENS", 7)
    smaller = Stock(save_model(tmp_path, "qwen3", seed=1, num_hidden_layers=1, head_dim=16, vocab_size=VOCABULARY))
    _, offers = watched_run(tiny_model, monkeypatch, speculate="draft", draft=tmp_path)
    assert_claims(offers, lambda known, path: smaller.logits(known + path))
    rows, _ = watched_run(tiny_model, monkeypatch, speculate="draft", draft=tiny_model)
    assert all(row["accepted_tokens"] >= row["forward_passes"] - 2 for row in rows)


def save_eagle(folder, is_speculators, **options):
    torch.manual_seed(0)
    layer = {"model_type": "qwen3" if is_speculators else "llama", "hidden_size": HIDDEN, "intermediate_size": 80}
    layer |= {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "vocab_size": VOCABULARY,
        "rms_norm_eps": 1e-5,
    }
    sizes = {"self_attn.q_proj": (64, 128), "self_attn.k_proj": (32, 128), "self_attn.v_proj": (32, 128)}
    sizes |= {
        "self_attn.o_proj": (64, 64),
        "mlp.gate_proj": (80, 64),
        "mlp.up_proj": (80, 64),
        "mlp.down_proj": (64, 80),
    }
    sizes |= dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm"), (64,))
    sizes |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm") if is_speculators else (), (16,))
    sizes = {f"{'layers.0' if is_speculators else 'midlayer'}.{name}": size for name, size in sizes.items()}
    sizes |= {"fc": (64, 192), "norm": (64,), "lm_head": (200, 64)} | (
        {"embed_tokens": (VOCABULARY, 64)} if is_speculators else {}
    )
    sizes |= {"input_norm": (192,)} if options.get("norm_before_fc") else {}
    sizes |= {f"fc_norm.{i}": (64,) for i in range(3 * options.get("fc_norm", 0))}
    tensors = {f"{name}.weight": random(*size) + ("norm" in name) for name, size in sizes.items()}
    tensors["d2t"] = 2 * torch.arange(200) + 1
    if is_speculators:
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": layer | {"rope_theta": 500.0}}
        save_file(tensors, folder / "model.safetensors")
    else:
        config = layer | {"architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1}
        torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(config | {"draft_vocab_size": 200} | options))
    return {
        name.replace("layers.0.", "").replace("midlayer.", "").removesuffix(".weight"): each
        for name, each in tensors.items()
    }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eagle_aux_hidden_state_layer_ids": [3, 1, 5], "norm_before_residual": True, "norm_before_fc": True},
        {"fc_norm": True, "norm_output": True},
    ],
)
def test_eagle_guesses_as_a_slow_version_does(options, tmp_path, monkeypatch):
    model = save_model(tmp_path / "target", num_hidden_layers=8)
    stock, w, theta = Stock(model).model, save_eagle(tmp_path, bool(options), **options), 500 if options else 10000

    def norm(states, name):
        return F.rms_norm(states, w[name].shape, w[name], 1e-5) if name in w else states

    def step(features, next_tokens):
        """At the positions from 0, each with the embedding of the token after it."""
        embedded = w.get("embed_tokens", stock.model.embed_tokens.weight)[next_tokens]
        joined = torch.cat([norm(embedded, "input_layernorm"), norm(features, "hidden_norm")], 1)
        q, k, v = ((joined @ w[f"self_attn.{n}_proj"].T).view(len(joined), -1, 16).transpose(0, 1) for n in "qkv")
        turns = torch.polar(torch.ones(1), torch.arange(len(joined))[:, None] / theta ** (torch.arange(8) / 8))
        q, k = (torch.complex(*norm(x, f"self_attn.{n}_norm").chunk(2, -1)) * turns for x, n in ((q, "q"), (k, "k")))
        q, k = (torch.cat([each.real, each.imag], -1) for each in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1).flatten(1)
        u = (norm(features, "hidden_norm") if options.get("norm_before_residual") else features) + mixed @ w[
            "self_attn.o_proj"
        ].T
        inner = norm(u, "post_attention_layernorm")
        return (u + (F.silu(inner @ w["mlp.gate_proj"].T) * (inner @ w["mlp.up_proj"].T)) @ w["mlp.down_proj"].T)[-1]

    def slow_logits(known, path):
        entering = stock(torch.tensor([known[:-1]]), output_hidden_states=True).hidden_states
        taps = [
            norm(entering[tap][0], f"fc_norm.{i}")
            for i, tap in enumerate(options.get("eagle_aux_hidden_state_layer_ids", [2, 4, 5]))
        ]
        features = norm(torch.cat(taps, 1), "input_norm") @ w["fc"].T
        for depth in range(len(path) + 1):
            y = step(features, (known + path[:depth])[1:])
            features = torch.cat([features, (norm(y, "norm") if options.get("norm_output") else y)[None]])
        return torch.full((VOCABULARY,), -torch.inf).index_copy(
            0, torch.arange(200) + w["d2t"], w["lm_head"] @ norm(y, "norm")
        )

    assert_claims(watched_run(model, monkeypatch, speculate="eagle3", draft=tmp_path)[1], slow_logits)


def test_an_owners_own_heads_draft_for_it(tmp_path):
    net = save_quazimoto(tmp_path)
    net.embedding.weight *= 0.01  # Then it soon repeats itself, which heads can foresee.
    save_quazimoto(
        tmp_path, model={name: each * (0 if "mtp" in name else 1) for name, each in net.state_dict().items()}
    )
    request = [{"prompt": "the", "max_tokens": 20}]
    (plain,), (fast,) = (
        engine_in(tmp_path).run(request),
        engine_in(tmp_path, speculate="mtp", draft_tokens=2).run(request),
    )
    assert fast["token_ids"] == plain["token_ids"] and fast["accepted_tokens"] >= 8
    save_quazimoto(tmp_path, is_hybrid=True)
    with pytest.raises(Refusal, match="cannot be wound back"):
        engine_in(tmp_path, speculate="mtp")


def test_what_cannot_work_is_refused(tiny_model, hybrid_model, tmp_path):
    other = save_model(tmp_path / "other", tokenizer="pieces")
    save_eagle(tmp_path, False)
    for model, options, message in [
        (hybrid_model, {"speculate": "ngram"}, "both recurrent layers and an early exit"),
        (tiny_model, {"speculate": "ngram", "kv_stats": "x"}, "pruned cache"),
        (tiny_model, {"speculate": "mtp"}, "needs --draft"),
        (tiny_model, {"draft": other}, "needs --speculate"),
        (tiny_model, {"speculate": "draft", "draft": other}, "the same tokenizer"),
        (tiny_model, {"speculate": "medusa", "draft": other}, "no Medusa heads"),
        (tiny_model, {"speculate": "eagle3", "draft": tmp_path}, "has 2 layers"),
    ]:
        with pytest.raises(Refusal, match=message):
            batchrun.Engine(model, **options)


@pytest.mark.parametrize("kind", quick(1, ["mtp", "medusa"]))
@pytest.mark.slow
def test_heads_trained_on_a_jobs_results_are_accepted_on_other_prompts(job, kind, tmp_path, warm_workers):
    def requests(first, count):  # The pattern gives a random model something to learn.
        return [{"id": n, "prompt": prose(n, 4), "regex": "(the rent ){9}"} for n in range(first, first + count)]

    job.write(requests(0, 40))
    batchrun.run(job.manifest, model=job.model, precision="fp32")
    heads, trace = tmp_path / "heads.safetensors", tmp_path / "trace.jsonl"
    flags = "--output", job.output, "--to", heads, "--kind", kind, "--epochs", 15, "--json"
    assert json.loads(run_command("train-heads", *flags).stdout)["held_out_accuracy"][0] > 0.3
    plain = batchrun.Engine(job.model, precision="fp32").run(requests(40, 3))

    job.write(requests(0, 43))
    summary = job.run(
        "--speculate", kind, "--draft", heads, "--draft-tokens", 8, "--speculation-trace", trace, "--max-batch", 2
    )
    assert [job.rows()[row["id"], None]["token_ids"] for row in plain] == [row["token_ids"] for row in plain]
    assert summary["computed"] == 3 and summary["accepted_tokens"] > 0.4 * summary["generated_tokens"]
    cycles = list(map(json.loads, trace.read_text().splitlines()))
    assert sum(each["accepted"] for each in cycles) == summary["accepted_tokens"]
    assert sum(len(each["drafts"]) for each in cycles) == summary["drafted_tokens"]
