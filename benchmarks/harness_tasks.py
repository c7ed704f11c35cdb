"""Writes task files for lm-evaluation-harness, with their data, so that it needs no hub."""

from pathlib import Path
from typing import Any

import yaml

from benchmarks.measure import write_jsonl

_NUM_SHOTS = 5
_MAX_GENERATIONS = 60


def write_tasks(folder: Path, questions: list[dict[str, Any]], documents: list[str]) -> Path:
    """Write four tasks into the folder, and return it. Each question has its `choices`, and a letter as its `answer`.

    - `choices` scores each option's text, after examples that are drawn anew for each question, as ARC does.
    - `choices_fixed` scores the letters, after the same examples for all, as MMLU does.
    - `perplexity` is over the documents.
    - `generation` writes the answer to a question.
    """
    rows = []
    for question in questions:
        gold = ord(question["answer"]) - ord("A")
        rows.append({"question": question["question"], "choices": question["choices"], "gold": gold})
    few_shot = {"fewshot_split": "test", "num_fewshot": _NUM_SHOTS}
    accuracy = {"output_type": "multiple_choice", "doc_to_target": "gold", "metric_list": [{"metric": "acc"}]}

    bare_question = {"doc_to_text": "Question: {{question}}\nAnswer:"}
    _write_task(folder, "choices", rows, few_shot | accuracy | bare_question | {"doc_to_choice": "choices"})

    options = "".join(f"\n{letter}. {{{{choices[{index}]}}}}" for index, letter in enumerate("ABCD"))
    lettered = {
        "doc_to_text": "{{question}}" + options + "\nAnswer:",
        "doc_to_choice": list("ABCD"),
        "fewshot_config": {"sampler": "first_n"},
    }
    _write_task(folder, "choices_fixed", rows, few_shot | accuracy | lettered)

    rolling = {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "word_perplexity"}, {"metric": "bits_per_byte"}],
    }
    _write_task(folder, "perplexity", [{"text": document} for document in documents], rolling)

    written = {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[gold]}}",
        "generation_kwargs": {"until": ["\n", "Question:"], "max_gen_toks": 24},
        "filter_list": [{"name": "strip", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}],
        "metric_list": [{"metric": "exact_match", "ignore_case": True, "ignore_punctuation": True}],
    }
    _write_task(folder, "generation", rows[:_MAX_GENERATIONS], few_shot | bare_question | written)
    return folder


def _write_task(folder: Path, name: str, rows: list[dict[str, Any]], keys: dict[str, Any]) -> None:
    data_file = write_jsonl(folder / f"{name}.jsonl", rows)
    source = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data_file)}, "cache_dir": str(folder / "datasets")},
        "test_split": "test",
    }
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(source | keys))
