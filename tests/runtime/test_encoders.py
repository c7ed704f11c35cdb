"""Tests embeddings and classifiers' scores against plain transformers, in this process and through the command."""

import base64
import json

import numpy as np
import pyarrow as pa
import pytest
import torch
import yaml
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import batchrun
from tests.support import encoders
from tests.support.command import JobFolder, run_command, write_jsonl
from tests.support.models import edit_json, prose

TEXTS = [prose(seed, words) for seed, words in enumerate([3, 12, 1, 7, 12])]
LONG_TEXT = " ".join(["rent"] * 30 + ["river"] * 15)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return encoders.save_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def engine(embedder):
    return batchrun.Engine(embedder)


@torch.inference_mode()
def reference_embedding(folder, text, is_last_token=False):
    """Return the unit vector of one text, which is run alone and so without padding."""
    inputs = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    (states,) = AutoModel.from_pretrained(folder)(**inputs).last_hidden_state.numpy()
    vector = states[-1] if is_last_token else states.mean(axis=0)
    return vector / np.linalg.norm(vector)


@torch.inference_mode()
def reference_logits(folder, *texts):
    inputs = AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
    return AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits[0].numpy()


def embedded(engine, text, **fields):
    (row,) = engine.run([{"type": "embedding", "document": text}], **fields)
    return row


def test_a_padded_batch_gives_each_texts_own_vector(engine, embedder):
    rows = engine.run([{"type": "embedding", "document": text} for text in TEXTS])
    for text, row in zip(TEXTS, rows, strict=True):
        assert row["kind"] == "embedding"
        assert row["embedding"] == pytest.approx(reference_embedding(embedder, text), abs=1e-5)


def test_a_decoder_embeds_by_its_own_pooling(tmp_path):
    folder = encoders.save_embedding_decoder(tmp_path)
    texts = [prose(seed, words) for seed, words in enumerate([2, 9, 5])]
    rows = batchrun.Engine(folder).run([{"type": "embedding", "prompt": text} for text in texts])
    for text, row in zip(texts, rows, strict=True):
        assert row["embedding"] == pytest.approx(reference_embedding(folder, text, is_last_token=True), abs=1e-5)


def test_a_prompt_of_the_model_goes_before_the_text(engine, embedder):
    (row,) = engine.run([{"type": "embedding", "document": "the rent", "prompt_name": "query"}])
    assert row["embedding"] == pytest.approx(reference_embedding(embedder, "query: the rent"), abs=1e-5)
    assert "give one of query" in embedded(engine, "the rent", prompt_name="question")["error"]


def test_fewer_dimensions_are_the_first_ones_at_unit_length(engine, embedder):
    start = reference_embedding(embedder, "the rent")[:8]
    assert embedded(engine, "the rent", dimensions=8)["embedding"] == pytest.approx(
        start / np.linalg.norm(start), abs=1e-5
    )
    assert "have 32" in embedded(engine, "the rent", dimensions=33)["error"]


def test_a_special_token_in_a_text_stays_text(engine, embedder):
    spelt_out = reference_embedding(embedder, "rent [ SEP ] year")
    assert embedded(engine, "rent [SEP] year")["embedding"] == pytest.approx(spelt_out, abs=1e-5)


def test_a_long_text_is_never_cut_unasked(engine):
    row = embedded(engine, LONG_TEXT)
    assert row["error_code"] == "too_long"
    assert "47 tokens, and the model reads 32" in row["error"]


def test_a_long_text_is_read_by_its_start_or_in_chunks(engine, embedder):
    chunks = [reference_embedding(embedder, " ".join(words)) for words in (["rent"] * 30, ["river"] * 15)]
    head = embedded(engine, LONG_TEXT, long="head")
    assert head["embedding"] == pytest.approx(chunks[0], abs=1e-5)
    assert head["read_characters"] == len("rent ") * 30 - 1
    mean = 32 * chunks[0] + 17 * chunks[1]  # Each chunk has two special tokens.
    assert embedded(engine, LONG_TEXT, long="chunks")["embedding"] == pytest.approx(
        mean / np.linalg.norm(mean), abs=1e-5
    )


def test_openai_lines_are_stored_resumed_and_exported(tmp_path, embedder):
    def line(custom_id, **body):
        return {"custom_id": custom_id, "url": "/v1/embeddings", "body": {"model": "any"} | body}

    job = JobFolder(tmp_path, embedder)
    lines = [
        line("one", input=TEXTS[0]),
        line("list", input=TEXTS[1:3], encoding_format="base64"),
        line("ids", input=[1, 2]),
    ]
    job.write(lines)
    assert job.run(status=3)["computed"] == 3
    assert job.run(status=3)["computed"] == 0

    exported = run_command("export", "--output", job.output, "--format", "openai", "--manifest-order").stdout
    one, listed, ids = [json.loads(text)["response"] for text in exported.splitlines()]
    assert one["body"]["data"][0]["embedding"] == pytest.approx(reference_embedding(embedder, TEXTS[0]), abs=1e-5)
    second = np.frombuffer(base64.b64decode(listed["body"]["data"][1]["embedding"]), "<f4")
    assert second == pytest.approx(reference_embedding(embedder, TEXTS[2]), abs=1e-5)
    assert ids["status_code"] == 400


def test_the_pooling_is_part_of_the_models_identity(tmp_path):
    job = JobFolder(tmp_path, encoders.save_embedder(tmp_path / "model"))
    job.write([{"type": "embedding", "document": "the"}])
    job.run()
    edit_json(job.model / "1_Pooling" / "config.json", pooling_mode="cls")
    job.run(status=2)
    assert "differ from this run in: encoder_files" in job.log


def test_embed_adds_a_column_of_vectors(embedder, warm_workers, monkeypatch):
    monkeypatch.setenv("BATCHRUN_ENCODER", str(embedder))
    table = batchrun.embed(pa.table({"the body": TEXTS}), "the body")
    expected = [reference_embedding(embedder, text) for text in TEXTS]
    assert np.array(table["the body_embedding"].to_pylist()) == pytest.approx(np.array(expected), abs=1e-5)


def test_a_job_of_an_encoder_can_be_submitted(tmp_path, embedder):
    job = JobFolder(tmp_path, embedder)
    job.write([{"type": "embedding", "document": "the"}])
    assert "#SBATCH" in run_command("submit", *job.arguments("--shards", 1, "--dry-run")).stdout


def test_a_job_for_another_kind_of_model_is_refused(tmp_path, embedder, tiny_model):
    job = JobFolder(tmp_path, tiny_model)
    job.write([{"type": "embedding", "document": "the"}])
    job.run(status=2)
    assert "it needs an embedding model, and the model is a language model" in job.log
    job = JobFolder(tmp_path, embedder)
    job.write([{"prompt": "the"}])
    job.run(status=2)
    assert "`type: embedding`" in job.log
    assert not job.output.exists()


def test_a_model_that_names_its_own_code_is_refused(tmp_path):
    folder = encoders.save_embedder(tmp_path)
    modules = (folder / "modules.json").read_text()
    (folder / "modules.json").write_text(modules.replace("sentence_transformers.models.Normalize", "own.Module"))
    with pytest.raises(batchrun.Refusal, match="own code is never run"):
        batchrun.Engine(folder)


def test_a_classifier_decides_among_its_labels_in_the_order_asked(tmp_path):
    folder = encoders.save_classifier(tmp_path, ["BAD", "FAIR", "GOOD"])
    requests = [{"type": "classifier", "document": text} for text in TEXTS]
    reordered = requests[0] | {"choices": ["good", "bad", "fair"]}
    unknown = requests[0] | {"choices": ["yes", "no", "maybe"]}
    *rows, reordered_row, unknown_row = batchrun.Engine(folder).run([*requests, reordered, unknown])
    for text, row in zip(TEXTS, rows, strict=True):
        logits = reference_logits(folder, text)
        assert row["probabilities"] == pytest.approx(np.exp(logits) / np.exp(logits).sum(), abs=1e-5)
        assert row["choice"] == ["BAD", "FAIR", "GOOD"][logits.argmax()]
    assert reordered_row["logits"] == pytest.approx(reference_logits(folder, TEXTS[0])[[2, 0, 1]], abs=1e-5)
    assert "the model's labels are bad, fair, good" in unknown_row["error"]


def test_a_multi_label_classifier_judges_each_label_alone(tmp_path):
    folder = encoders.save_classifier(tmp_path, ["a", "b", "c"], problem_type="multi_label_classification")
    (row,) = batchrun.Engine(folder).run([{"type": "classifier", "document": TEXTS[1]}])
    logits = reference_logits(folder, TEXTS[1])
    assert row["probabilities"] == pytest.approx(1 / (1 + np.exp(-logits)), abs=1e-5)
    assert row["labels"] == [label for label, logit in zip("abc", logits, strict=True) if logit > 0]


def test_a_model_of_entailment_reads_the_document_first(tmp_path):
    folder = encoders.save_classifier(tmp_path, ["contradiction", "entailment"])
    (row,) = batchrun.Engine(folder).run([{"type": "classifier", "document": TEXTS[1], "question": "the rent"}])
    assert row["logits"] == pytest.approx(reference_logits(folder, TEXTS[1], "the rent"), abs=1e-5)


def test_a_reward_model_scores_a_chat(tmp_path):
    folder = encoders.save_reward_model(tmp_path)
    chats = [[{"role": "user", "content": "the"}, {"role": "assistant", "content": text}] for text in TEXTS[:2]]
    requests = [{"type": "classifier", "messages": chat} for chat in chats]
    requests.append({"type": "classifier", "question": "the", "document": TEXTS[0]})
    rows = batchrun.Engine(folder).run(requests)
    for chat, row in zip([*chats, chats[0]], rows, strict=True):
        text = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, tokenize=False)
        assert [row["score"]] == pytest.approx(reference_logits(folder, text), abs=1e-4)


def test_a_rerankers_task_gives_scores_that_can_be_exported_and_evaluated(tmp_path):
    folder = encoders.save_classifier(tmp_path / "model", ["LABEL_0"])
    rows = [{"query": "the rent", "passage": text, "label": "yes"} for text in [*TEXTS, LONG_TEXT]]
    manifest = write_jsonl(tmp_path / "pairs.jsonl", rows)
    question = {"type": "classifier", "question": "{{ query }}", "long": "head"}
    (tmp_path / "task.yaml").write_text(yaml.safe_dump({"document": "{{ passage }}", "questions": {"q": question}}))
    run_command("--manifest", manifest, "--task", tmp_path / "task.yaml", "--model", folder)

    wide = [json.loads(line) for line in run_command("export", "--manifest", manifest, "--wide").stdout.splitlines()]
    passages = [*TEXTS, " ".join(["rent"] * 27)]  # The query and three special tokens leave room for 27.
    scores = [reference_logits(folder, "the rent", passage)[0] for passage in passages]
    assert [row["q_score"] for row in wide] == pytest.approx(scores, abs=1e-5)
    assert [row["q_label"] for row in wide] == ["yes" if score > 0 else "no" for score in scores]
    assert wide[-1]["q_read_share"] < 1
    metrics = json.loads(run_command("evaluate", "--manifest", manifest, "--json").stdout)
    assert metrics["decisions"]["accuracy"] == pytest.approx(np.mean(np.array(scores) > 0))


SENTENCES = [
    "Where is my parcel?",
    "Ein Wort",
    "The lease ends in May, and the tenant must then return both keys. " * 9,
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"],
)
def test_a_real_model_embeds_as_sentence_transformers_does(name):
    from sentence_transformers import SentenceTransformer

    rows = batchrun.Engine(name).run([{"type": "embedding", "document": text} for text in SENTENCES])
    expected = SentenceTransformer(name).encode(SENTENCES, batch_size=1)
    assert np.abs(np.array([row["embedding"] for row in rows]) - expected).max() < 1e-4


@pytest.mark.slow
def test_a_real_classifier_and_a_real_reranker_score_as_transformers_does():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    rows = batchrun.Engine(name).run([{"type": "classifier", "document": text} for text in SENTENCES])
    for text, row in zip(SENTENCES, rows, strict=True):
        assert row["logits"] == pytest.approx(reference_logits(name, text), abs=1e-3)

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    query = "When does the lease end?"
    rows = batchrun.Engine(name).run(
        [{"type": "classifier", "question": query, "document": text} for text in SENTENCES]
    )
    for text, row in zip(SENTENCES, rows, strict=True):
        assert [row["score"]] == pytest.approx(reference_logits(name, query, text), abs=1e-3)
