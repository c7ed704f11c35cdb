"""TriAttention, against transformers with a cache that is pruned by the formula, in complex numbers.

TriAttention keeps a generation's KV cache within a budget. It scores each key by how much future queries are likely to
attend to it, from stored statistics of the queries. The prompt and a window of the newest keys always stay.
"""

import json

import pytest
import torch

import batchrun
from batchrun.core.errors import Refusal
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.jobs.job import Job
from batchrun.training.fitting import write_kv_statistics
from tests.support.command import run_command, write_jsonl
from tests.support.engines import Reference, answer_all, engine_of

SAMPLE = list(range(20, 80))
PROMPT = list(range(100, 106))
# Of the tiny model.
NUM_HEADS = 4
NUM_KV_HEADS = 2
HEAD_DIM = 16
SLOT_BYTES = 512
FREQUENCIES = 1 / 10000 ** (torch.arange(8, dtype=torch.float64) / 8)


def as_complex(heads):
    """Join each pair of dimensions that RoPE rotates together into one complex number."""
    return torch.complex(*heads.double().chunk(2, -1))


@pytest.fixture(scope="module")
def statistics(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("statistics")
    manifest = write_jsonl(folder / "sample.jsonl", [{"id": 1, "prompt_token_ids": SAMPLE}])
    write_kv_statistics(Job((manifest,), str(tiny_model), precision="fp32"), folder / "stats.pt", most_tokens=1000)
    return folder / "stats.pt"


def test_the_statistics_are_of_the_queries_before_rope(tiny_model, statistics):
    reference = Reference(tiny_model)
    queries_by_layer = []

    def note_queries(module, inputs, output):
        queries_by_layer.append(as_complex(output.view(-1, NUM_HEADS, HEAD_DIM)))

    for layer in reference.model.model.layers:
        layer.self_attn.q_proj.register_forward_hook(note_queries)
    reference.logits(SAMPLE)

    stored = torch.load(statistics, weights_only=True)
    assert stored["metadata"]["head_dim"] == HEAD_DIM
    assert stored["metadata"]["rope_style"] == "half"
    assert len(stored["stats"]) == 8
    for layer, head in stored["metadata"]["sampled_heads"]:
        queries = queries_by_layer[layer][:, head]
        mean = queries.mean(0)
        expected = {"q_mean_real": mean.real, "q_mean_imag": mean.imag, "q_abs_mean": queries.abs().mean(0)}
        head_stats = stored["stats"][f"layer{layer:02}_head{head:02}"]
        torch.testing.assert_close(head_stats, expected, atol=1e-4, rtol=0, check_dtype=False)


def slow_head_scores(head_stats, keys, distances):
    """Return one query head's standardised scores for unrotated `keys`, which lie `distances` tokens back."""
    mean = torch.complex(head_stats["q_mean_real"], head_stats["q_mean_imag"])
    future_products = []
    for power in range(17):  # The mean query is tried 1, 2, 4 and so on up to 65,536 tokens ahead.
        rotation = torch.exp(1j * FREQUENCIES * (distances + 2**power))
        future_products.append((mean * keys.conj() * rotation).real.sum(1))
    query_spread = head_stats["q_abs_mean"] - mean.abs()
    scores = torch.stack(future_products).mean(0) + (query_spread * keys.abs()).sum(1)
    return (scores - scores.mean()) / scores.std(correction=0).clamp(min=1e-6)


def slow_scores(stats, keys_by_layer, positions, num_processed):
    """Return the scores [KV heads, keys] of the rotated keys at `positions` [KV heads, keys]."""
    total = torch.zeros(positions.shape, dtype=torch.float64)
    for layer, rotated_keys in enumerate(keys_by_layer):
        for kv_head in range(NUM_KV_HEADS):
            key_positions = positions[kv_head][:, None]
            keys = as_complex(rotated_keys[kv_head]) * torch.exp(-1j * FREQUENCIES * key_positions)
            scores_by_head = [
                slow_head_scores(stats[f"layer{layer:02}_head{head:02}"], keys, num_processed - key_positions)
                for head in (2 * kv_head, 2 * kv_head + 1)
            ]
            total[kv_head] += torch.stack(scores_by_head).amax(0) / len(keys_by_layer)
    return total


def for_each_kv_head(start, end):
    return torch.arange(start, end).expand(NUM_KV_HEADS, -1)


@torch.inference_mode()
def slow_pruned(reference, stats, prompt, count, budget, window):
    """Generate `count` greedy tokens with transformers, and prune its cache whenever that is full."""
    output = reference.model(torch.tensor([prompt]))
    cache = output.past_key_values
    generated = [output.logits[0, -1].argmax().item()]
    positions = for_each_kv_head(0, len(prompt))  # Of the keys in the cache.
    num_kept = max(budget - len(prompt), window)
    prunable = slice(len(prompt), -window)
    for position in range(len(prompt), len(prompt) + count - 1):
        length = positions.shape[1]
        if length == len(prompt) + num_kept + window:
            keys_by_layer = [layer.keys[0, :, prunable] for layer in cache.layers]
            scores = slow_scores(stats, keys_by_layer, positions[:, prunable], position)
            best = len(prompt) + scores.topk(num_kept - window).indices.sort().values
            kept = torch.cat([for_each_kv_head(0, len(prompt)), best, for_each_kv_head(length - window, length)], 1)
            positions = positions.gather(1, kept)
            indices = kept[None, ..., None].expand(1, NUM_KV_HEADS, -1, HEAD_DIM)
            for layer in cache.layers:
                layer.keys = layer.keys.gather(2, indices)
                layer.values = layer.values.gather(2, indices)
        newest = torch.tensor([generated[-1:]])
        logits = reference.model(newest, position_ids=torch.tensor([[position]]), past_key_values=cache).logits
        positions = torch.cat([positions, for_each_kv_head(position, position + 1)], 1)
        generated.append(logits[0, -1].argmax().item())
    return generated


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # Its successor is not in transformers 5.17.
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_pruned_generations_match_the_slow_version_and_leave_their_shared_prefix_alone(
    tiny_model, statistics, runs_ahead
):
    reference = Reference(tiny_model)
    stats = torch.load(statistics, weights_only=True)["stats"]
    prompts = [[*PROMPT, 7], [*PROMPT, 8, 9], PROMPT + SAMPLE[:20]]  # The last is longer than the budget.
    queries = [Query(Settings(max_tokens=45, ignore_eos=True), prompt_token_ids=prompt) for prompt in prompts]
    # 60 slots: too few for the longest unpruned, and the last starts only once others have pruned.
    engine = engine_of(tiny_model, kv_stats=statistics, kv_budget=18, kv_window=4, cache_bytes=60 * SLOT_BYTES)
    engine.runs_ahead = runs_ahead
    answers = answer_all(engine, queries)
    expected = [slow_pruned(reference, stats, prompt, count=45, budget=18, window=4) for prompt in prompts]
    assert [answer.token_ids for answer in answers] == expected
    assert answers[2].reused_tokens == len(PROMPT)
    # Without pruning the cache is too small, and with a larger one the answer differs.
    assert answer_all(engine_of(tiny_model, cache_bytes=60 * SLOT_BYTES), queries)[2].code == "cache_too_small"
    assert answers[0].token_ids != answer_all(engine_of(tiny_model), queries)[0].token_ids


def test_pruning_is_part_of_the_model_identity(job, tmp_path, warm_workers):
    job.write([{"id": 1, "prompt": "the rent", "max_tokens": 30}])
    run_command("kv-stats", *job.arguments("--to", tmp_path / "stats.pt"))
    batchrun.run(job.manifest, model=job.model, kv_stats=tmp_path / "stats.pt", kv_budget=24, kv_window=4)
    job.run("--kv-stats", tmp_path / "stats.pt", "--kv-budget", 25, "--kv-window", 4, status=2)
    assert "kv_pruning (budget 24, window 4 then, budget 25" in job.log


def test_a_model_with_recurrent_layers_is_refused(hybrid_model, statistics):
    with pytest.raises(Refusal, match="no recurrent layer"):
        batchrun.Engine(hybrid_model, kv_stats=statistics)


def test_the_statistics_of_another_model_are_refused(tiny_model, statistics, tmp_path):
    stored = torch.load(statistics, weights_only=True)
    stored["metadata"]["sampled_heads"].append([7, 0])
    torch.save(stored, tmp_path / "other.pt")
    with pytest.raises(Refusal, match="not a statistics file for this model"):
        batchrun.Engine(tiny_model, kv_stats=tmp_path / "other.pt")


def test_a_file_that_torch_did_not_write_is_refused(tiny_model, tmp_path):
    (tmp_path / "text.pt").write_text(json.dumps({}))
    with pytest.raises(Refusal, match=r"text\.pt"):
        batchrun.Engine(tiny_model, kv_stats=tmp_path / "text.pt")
