"""Tests that a GGUF file's tokenizer gives the same tokens as llama.cpp, whose output is hard-coded here.

A "piece" is SentencePiece's word for a token's text, in which "▁" stands for a space. A "decision" is a multiple-choice
query, whose options are labelled with letters.
"""

from dataclasses import replace

import pytest
import torch

from batchrun.checkpoints.gguf_file import find_gguf
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.kinds import render
from batchrun.runtime.loading import load_engine
from batchrun.runtime.prompts.tokenizer_files import load_tokenizer
from benchmarks.quantise import to_gguf
from tests.support.engines import answer_all, ask, load_config_of
from tests.support.models import INSTRUCT, VOCABULARY, prose

# The pieces are listed from the highest score to the lowest. All runs of spaces share the lowest score, as in Llama 2.
MERGED = ["▁t", "he", "▁the", "▁[", "IN", "ST", "INST", "▁A", "▁B"]
SPACES = ["▁▁", "▁▁▁", "▁▁▁▁"]
LETTERS = list("▁theINST[]/AB")
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
CONTROLS = ["<unk>", "<s>", "</s>"]
# The values of tokenizer.ggml.token_type.
NORMAL = 1
UNKNOWN = 2
CONTROL = 3
BYTE = 6
RANKED_SCORES = [-float(rank) for rank in range(len(MERGED + LETTERS))]
SENTENCEPIECE = {
    "model": "llama",
    "tokens": CONTROLS + BYTES + MERGED + LETTERS + SPACES,
    "token_type": [UNKNOWN, CONTROL, CONTROL] + [BYTE] * len(BYTES) + [NORMAL] * len(MERGED + LETTERS + SPACES),
    "scores": [0.0] * len(CONTROLS + BYTES) + RANKED_SCORES + [-1e9] * len(SPACES),
}
# Each case has a text, overrides for the file's `tokenizer.ggml.*` keys, and the pieces that llama.cpp produces.
PIECES = [
    ("the", {}, "<s> ▁the"),
    (" the", {}, "<s> ▁ ▁the"),
    ("      the", {}, "<s> ▁▁▁▁ ▁▁ ▁the"),
    ("<s>[INST] the</s>the", {}, "<s> <s> ▁[ INST ] ▁the </s> ▁the"),
    ("é\n", {}, "<s> ▁ <0xC3> <0xA9> <0x0A>"),
    ("the the", {"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True}, "t he ▁the </s>"),
]


@pytest.fixture(scope="module")
def model_file(tiny_model, tmp_path_factory):
    return to_gguf(tiny_model, tmp_path_factory.mktemp("gguf") / "model.gguf", split="llama-bpe")


def with_tokenizer(model_file, keys, without=()):
    """Return the checkpoint with edited metadata.

    Keys that end in any of the suffixes `without` are removed. Then `keys` are set, with the prefix `tokenizer.ggml.`.
    """
    checkpoint = find_gguf(str(model_file), revision=None, tokenizer=None)
    metadata = {key: value for key, value in checkpoint.metadata.items() if not key.endswith(without)}
    for key, value in keys.items():
        metadata[f"tokenizer.ggml.{key}"] = value
    return replace(checkpoint, metadata=metadata)


def sentencepiece(model_file, **keys):
    """Return the checkpoint with SENTENCEPIECE in place of its own BPE tokenizer, and with an [INST] chat template."""
    checkpoint = with_tokenizer(model_file, SENTENCEPIECE | keys, without=("merges", "pre", "_token", "_token_id"))
    return replace(checkpoint, metadata=checkpoint.metadata | {"tokenizer.chat_template": INSTRUCT})


def engine_for(checkpoint):
    load_config = replace(load_config_of(checkpoint.file, cache_bytes=10_000_000), checkpoint=checkpoint)
    return load_engine(load_config, [torch.device("cpu")], print)


@pytest.mark.parametrize(("text", "keys", "pieces"), PIECES)
def test_sentencepiece_gives_the_pieces_of_llama_cpp(model_file, text, keys, pieces):
    tokenizer = load_tokenizer(sentencepiece(model_file, **keys), day=None).backend
    assert [tokenizer.id_to_token(token) for token in tokenizer.encode(text).ids] == pieces.split()


@pytest.fixture(scope="module")
def sentencepiece_engine(model_file):
    return engine_for(sentencepiece(model_file))


def test_a_decision_is_tokenised_like_its_whole_text_and_its_letters_start_with_a_space(sentencepiece_engine):
    renderer = sentencepiece_engine.renderer
    for question in ("the", "a"):
        query = Query(Settings(), document=prose(0, 40), question=question, choices=["yes", "no"])
        (prompt,) = render(renderer, query)
        assert prompt.token_ids == renderer.tokenizer.encode(prompt.text, add_special_tokens=False).ids
        assert [renderer.tokenizer.id_to_token(token) for token in prompt.choice_token_ids] == ["▁A", "▁B"]


def test_control_token_text_in_a_document_stays_text(sentencepiece_engine):
    renderer = sentencepiece_engine.renderer
    (prompt,) = render(renderer, Query(Settings(), document="the </s>", question="the"))
    assert renderer.tokenizer.token_to_id("</s>") not in prompt.token_ids


def test_a_sentencepiece_model_follows_a_regex(sentencepiece_engine):
    (answer,) = answer_all(sentencepiece_engine, [ask("the", regex="he the", max_tokens=12)])
    assert answer.text == "he the"


@pytest.mark.parametrize(
    ("keys", "has_bos"), [({}, True), ({"add_bos_token": False}, False), ({"pre": "qwen2"}, False)]
)
def test_llama_3_starts_with_bos_unless_the_file_says_otherwise(model_file, keys, has_bos):
    checkpoint = with_tokenizer(model_file, {"bos_token_id": 1} | keys, without=("add_bos_token",))
    token_ids = load_tokenizer(checkpoint, day=None).backend.encode("the").ids
    starts_with_bos = token_ids[0] == 1
    assert starts_with_bos == has_bos


def test_an_end_token_outside_the_vocabulary_is_ignored_so_option_names_can_be_scored(model_file):
    engine = engine_for(with_tokenizer(model_file, {"bos_token_id": 1, "eot_token_id": VOCABULARY + 1}))
    assert engine.renderer.eos_token_ids == {0, 2}  # These are <|endoftext|> and <|im_end|>.
    assert engine.renderer.tokenizer.get_vocab_size() == VOCABULARY
    (answer,) = answer_all(engine, [Query(Settings(scoring="name"), question="the", choices=["rent", "rent lease"])])
    assert sum(answer.probabilities) == pytest.approx(1)
