"""Tests BERT-like encoders on the tuned path against transformers, which runs each text alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import batchrun
from batchrun.runtime.encoders.bert import PackedBert
from batchrun.runtime.kernels import native
from batchrun.runtime.kernels.plain import LayerNorm
from tests.support import encoders
from tests.support.models import edit_json, prose

TEXTS = [prose(seed, words) for seed, words in enumerate([3, 21, 1, 7, 12, 20])]
FAMILIES = ["bert", "roberta", "xlm-roberta", "distilbert"]


def embeddings(engine, texts):
    return np.array([row["embedding"] for row in engine.run([{"type": "embedding", "document": t} for t in texts])])


def kernels_of(engine):
    return engine._session.engine.numerics["encoder_kernels"]


@torch.inference_mode()
def reference_states(folder, text):
    token_ids = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")["input_ids"]
    return AutoModel.from_pretrained(folder)(token_ids).last_hidden_state[0]


@pytest.mark.parametrize(("family", "pooling"), list(zip(FAMILIES, ["cls", "mean", "cls", "mean"], strict=True)))
def test_packed_embeddings_are_those_of_transformers_and_the_same_in_any_batch(family, pooling, tmp_path):
    folder = encoders.save_embedder(tmp_path, pooling=pooling, family=family)
    engine = batchrun.Engine(folder)
    assert kernels_of(engine).startswith("native") and "plain" not in kernels_of(engine)
    together = embeddings(engine, TEXTS)
    for text, vector in zip(TEXTS, together, strict=True):
        states = reference_states(folder, text)
        assert vector == pytest.approx(F.normalize(states[0] if pooling == "cls" else states.mean(0), dim=0), abs=1e-5)
        assert np.array_equal(vector, embeddings(engine, [text])[0])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_classifier_scores_a_pair_as_transformers_does(family, tmp_path):
    folder = encoders.save_classifier(tmp_path, ["a", "b", "c"], family=family)
    engine = batchrun.Engine(folder)
    assert kernels_of(engine)
    rows = engine.run([{"type": "classifier", "question": "the rent", "document": text} for text in TEXTS])
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    for text, row in zip(TEXTS, rows, strict=True):
        inputs = AutoTokenizer.from_pretrained(folder)("the rent", text, return_tensors="pt")
        assert row["logits"] == pytest.approx(model(**inputs).logits[0].tolist(), abs=1e-4)


@pytest.mark.parametrize("options", [{"hidden_act": "relu"}, {"pooling": "max"}])
def test_another_activation_or_pooling_stays_with_the_library(options, tmp_path):
    assert kernels_of(batchrun.Engine(encoders.save_embedder(tmp_path, **options))) is None


def test_an_encoder_whose_outputs_differ_when_packed_stays_with_the_library(tmp_path, monkeypatch):
    folder = encoders.save_embedder(tmp_path)
    pooled = PackedBert.pooled
    monkeypatch.setattr(PackedBert, "pooled", lambda *arguments: pooled(*arguments) + 0.05)
    with pytest.warns(UserWarning, match="runs with padding"):
        engine = batchrun.Engine(folder)
    assert embeddings(engine, TEXTS[:1])[0] == pytest.approx(
        F.normalize(reference_states(folder, TEXTS[0]).mean(0), dim=0), abs=1e-5
    )


def test_the_plain_kernels_and_bf16_agree_with_fp32(tmp_path):
    folder = encoders.save_embedder(tmp_path)
    edit_json(folder / "sentence_bert_config.json", max_seq_length=200)
    texts = [*TEXTS, prose(9, 150)]  # This one has several blocks of keys.
    expected = [F.normalize(reference_states(folder, text).mean(0), dim=0) for text in texts]
    for options, tolerance in (({}, 1e-5), ({"kernels": "plain"}, 1e-5), ({"precision": "bf16"}, 3e-2)):
        engine = batchrun.Engine(folder, **options)
        assert kernels_of(engine)
        assert embeddings(engine, texts) == pytest.approx(np.array(expected), abs=tolerance)


@pytest.mark.parametrize("variant", native.variants_for(torch.float32))
def test_the_native_gelu_and_layer_norm_are_exact_at_odd_sizes(variant):
    kernels = native.NativeKernels(variant, native.library_path(variant), torch.float32)
    inputs = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e4, 1e4, torch.nan])])[:, None]
    outputs = kernels.gelu_linear(torch.ones(3, 1), bias=None)(inputs)
    torch.testing.assert_close(outputs[:, 2:].double(), F.gelu(inputs.double()), atol=5e-7, rtol=0, equal_nan=True)

    residual, update = torch.randn(2, 19, 37, generator=torch.Generator().manual_seed(0)) + 3
    norm = LayerNorm(update[0].clone(), update[1].clone(), epsilon=1e-12)
    expected = F.layer_norm(residual + update, (37,), norm.weight, norm.bias, norm.epsilon)
    torch.testing.assert_close(kernels.add_and_layer_norm(residual, update, norm), expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(residual, expected, atol=1e-5, rtol=1e-5)
