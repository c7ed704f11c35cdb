"""Tests what `batchrun tune` does with an encoder, with skewed classes and after an interruption.

"Gold" rows are those whose right answers are known. The models are random, but a row's words give its topic away.
"""

import json
import random

import numpy as np
import pytest
import yaml
from sklearn.metrics import f1_score

import batchrun
from batchrun.jobs.command_line import job_from
from batchrun.quality.gold import GoldReader
from batchrun.quality.tuning import macro_f1
from batchrun.training.tune import halving, journal, tuner
from batchrun.training.tune.gold_rows import GoldRows, gold_questions
from batchrun.training.tune.variants import WITH_JOINED_PROBE
from tests.support.command import run_command, write_jsonl
from tests.support.encoders import save_embedder

TOPICS = {"homes": ["rent", "lease", "tenant"], "water": ["river", "harbour", "water"], "time": ["month", "year"]}


def rows_of(numbers, noise=0.0):
    """Yield rows whose text is made of their topic's words. A share `noise` of them has a random label."""
    for number in numbers:
        generator = random.Random(number)
        topic = list(TOPICS)[number % 3]
        text = " ".join(generator.choices(TOPICS[topic], k=12))
        yield {"text": text, "topic": generator.choice(list(TOPICS)) if generator.random() < noise else topic}


def write_task(folder, model, **keys):
    question = {"question": "Document", "choices": list(TOPICS), "gold": "topic"} | keys
    task = {"document": "{{ text }}", "model": str(model), "precision": "fp32", "questions": {"q": question}}
    (folder / "task.yaml").write_text(yaml.safe_dump(task))
    return folder / "task.yaml"


def tune_here(folder, encoder):
    job = job_from({"manifest": (folder / "gold.jsonl",), "task": folder / "task.yaml"})
    return tuner.tune_task(job, GoldReader((), None), folder / "tuned.yaml", max_cost=1, encoder=str(encoder))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("encoder"))


def test_an_encoder_that_suffices_runs_alone_and_its_gold_rows_calibrate(tmp_path, tiny_model, encoder):
    write_jsonl(tmp_path / "gold.jsonl", rows_of(range(90)))
    write_task(tmp_path, tiny_model)
    (compared,) = tune_here(tmp_path, encoder).questions
    assert [score.name for score in compared.ways] == ["encoder, head"]
    assert yaml.safe_load((tmp_path / "tuned.yaml").read_text())["model"] == str(encoder)

    new_rows = list(rows_of(range(1000, 1030)))
    write_jsonl(tmp_path / "new.jsonl", [row | {"topic": ""} for row in new_rows])
    run_command("--manifest", "new.jsonl", "--task", "tuned.yaml", cwd=tmp_path)
    (fit,) = json.loads(run_command("calibrate", "--output", "new.results", "--json", cwd=tmp_path).stdout)["fits"]
    assert fit["fitted_rows"] + fit["held_out"]["rows"] == 90
    wide = map(json.loads, run_command("export", "--output", "new.results", "--wide", cwd=tmp_path).stdout.splitlines())
    assert [row["q_label"] for row in wide] == [row["topic"] for row in new_rows]

    other = save_embedder(tmp_path / "other", seed=1)
    refused = run_command("--manifest", "new.jsonl", "--task", "tuned.yaml", "--model", other, status=2, cwd=tmp_path)
    assert "differs from that" in refused.stderr


def test_a_joined_probe_runs_as_it_was_fitted(tmp_path, tiny_model, encoder, monkeypatch, warm_workers):
    write_jsonl(tmp_path / "gold.jsonl", rows_of(range(30), noise=0.3))
    write_task(tmp_path, tiny_model, scoring="letter")
    expected = {}

    def choose_joined(contest):
        trial = contest.own
        variant = next(variant for variant in trial.variants if variant.addition == WITH_JOINED_PROBE)
        hidden = trial._training_states()
        probe = variant.probe
        states = hidden.states[:, hidden.depths.index(probe.depth)]
        embeddings = contest._embeddings.of_rows[hidden.row_indices]
        logits = states @ probe.weight.T + embeddings @ probe.encoder_weight.T + probe.bias
        for index, row_logits in zip(hidden.row_indices, logits, strict=True):
            expected[trial.rows.graded[index].row["id"]] = row_logits
        return variant

    monkeypatch.setattr(halving.Contest, "finish", choose_joined)
    tune_here(tmp_path, encoder)
    summary = batchrun.run(tmp_path / "gold.jsonl", task=tmp_path / "tuned.yaml")
    rows = batchrun.read_results(summary.output).to_pylist()
    assert len(rows) == len(expected) == 30
    for row in rows:
        assert row["logits"] == pytest.approx(expected[row["id"]], abs=1e-3)


def test_an_interrupted_tune_resumes_without_repeating_an_answer(tmp_path, tiny_model, monkeypatch):
    write_jsonl(tmp_path / "gold.jsonl", rows_of(range(270), noise=0.3))
    write_task(tmp_path, tiny_model, scoring="letter")
    computed = []
    answer_queries = journal.answer_queries

    def stopping_in_the_second_round(engine, queries, after_step):
        if len(computed) == 1:
            computed.append([])
            raise KeyboardInterrupt
        computed.append(queries)
        return answer_queries(engine, queries, after_step=after_step)

    monkeypatch.setattr(journal, "answer_queries", stopping_in_the_second_round)
    with pytest.raises(KeyboardInterrupt):
        tune_here(tmp_path, "none")
    file = journal.journal_file(tmp_path / "tuned.yaml")
    file.write_bytes(file.read_bytes()[:-5])  # A crash may cut the last answer short.
    tune_here(tmp_path, "none")
    first_round, _, first_round_again, *_ = computed
    assert len(first_round) > 32
    assert len(first_round_again) == 1
    assert not file.exists()


def test_no_class_spends_more_than_half_its_gold_rows_as_examples(tmp_path):
    topics = ["homes"] * 40 + ["water"] * 2 + ["time"]
    write_jsonl(tmp_path / "gold.jsonl", [{"text": f"{number}", "topic": topic} for number, topic in enumerate(topics)])
    job = job_from({"manifest": (tmp_path / "gold.jsonl",), "task": write_task(tmp_path, "unused")})
    graded = list(gold_questions(job, GoldReader((), None))["q"].decisions)
    rows = GoldRows("q", job.task_content.questions["q"], graded, reads_files=False)
    assert np.bincount([example.gold[0] for example in rows.examples], minlength=3).tolist() == [7, 1, 0]
    assert rows.is_skewed


def test_macro_f1_is_that_of_scikit_learn():
    gold, predictions = np.random.default_rng(0).integers(6, size=(2, 40))
    assert macro_f1(gold, predictions) == pytest.approx(f1_score(gold, predictions, average="macro"))
