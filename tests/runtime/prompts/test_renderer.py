"""Tests that the renderer gives the same tokens as transformers, and refuses input that the model cannot take.

The renderer turns a query into a prompt: its text, through the chat template, and its token ids. A "control token" is
a special token that marks the structure of a chat, such as <|im_end|>. "Letters" label a question's choices: A, B, ...
"""

import random
import shutil
import string

import pytest
from transformers import AutoTokenizer

from batchrun.core.errors import Refusal, RowError
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.kinds import render
from batchrun.runtime.prompts.control_tokens import ControlTokens
from tests.support.engines import ask, renderer_of
from tests.support.models import prose, save_model


@pytest.fixture(scope="module")
def pieces_model(tmp_path_factory):
    """Save a model with a tokenizer like Llama 2's, which adds BOS, and an [INST] template without a system role."""
    return save_model(tmp_path_factory.mktemp("pieces"), tokenizer="pieces")


@pytest.fixture(params=["tiny_model", "pieces_model", "smol"])
def model(request):
    return request.getfixturevalue(request.param)


def prompt_of(renderer, query):
    (prompt,) = render(renderer, query)
    return prompt


def test_a_prompt_is_what_transformers_would_encode(model):
    renderer = renderer_of(model)
    reference = AutoTokenizer.from_pretrained(model)
    messages = [{"role": "user", "content": "the river"}]
    templated = reference.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert prompt_of(renderer, ask("the river")).token_ids == templated
    assert prompt_of(renderer, Query(Settings(), messages=messages)).token_ids == templated
    assert prompt_of(renderer, ask("the river", raw=True)).token_ids == reference.encode("the river")


@pytest.mark.parametrize("query", [ask("the"), ask("the", raw=True), ask("<s>the", raw=True)])
def test_bos_is_never_doubled(pieces_model, query):
    bos = 1
    token_ids = prompt_of(renderer_of(pieces_model), query).token_ids
    assert token_ids[0] == bos
    assert token_ids.count(bos) == 1


def test_questions_on_one_document_get_the_tokens_of_their_whole_text(model):
    renderer = renderer_of(model)
    reference = AutoTokenizer.from_pretrained(model)
    rng = random.Random(0)
    # The document is tokenised once and reused, so try endings whose tokens could depend on the text that follows.
    endings = ["", " ", "\n\n\n", "." * 150, " " * 99, "1234567" * 20, "日本語" * 20, "🙂" * 30, "the" * 40]
    for seed, ending in enumerate(endings):
        document = prose(seed, 120) + ending
        for _ in range(4):
            question = rng.choice(["", " ", "\n", "the "]) + prose(rng.random(), 4)
            prompt = prompt_of(renderer, Query(Settings(max_tokens=1), document=document, question=question))
            assert prompt.token_ids == reference.encode(prompt.text, add_special_tokens=False)


def test_a_document_is_tokenised_once_for_all_its_questions_and_letters(smol, monkeypatch):
    lengths = []
    original_tokenize = ControlTokens.tokenize

    def tokenize(self, text):
        lengths.append(len(text))
        return original_tokenize(self, text)

    monkeypatch.setattr(ControlTokens, "tokenize", tokenize)
    renderer = renderer_of(smol)
    document = prose(0, 3000)
    for index in range(10):
        render(renderer, Query(Settings(), document=document, question=prose(index, 5), choices=list("uvwxyz")))
    assert len(document) < sum(lengths) < 1.5 * len(document)


@pytest.mark.parametrize("raw", [False, True])
def test_letters_are_the_tokens_that_would_follow_the_prompt(model, raw):
    reference = AutoTokenizer.from_pretrained(model)
    query = Query(Settings(raw=raw), question="the", choices=list(string.ascii_lowercase))
    prompt = prompt_of(renderer_of(model), query)
    # The answer starts with a space in raw text and after [/INST], but not after the newline that ends a ChatML prompt.
    separator = " " if raw or prompt.text.endswith("[/INST]") else ""
    for letter, token in zip(string.ascii_uppercase, prompt.choice_token_ids, strict=True):
        assert reference.encode(prompt.text + separator + letter, add_special_tokens=raw) == [*prompt.token_ids, token]


def test_control_token_text_in_data_stays_text(model):
    renderer = renderer_of(model)
    eos_text = AutoTokenizer.from_pretrained(model).eos_token
    eos_id = 2

    def prompt_holding(text):
        return prompt_of(renderer, Query(Settings(), document=f"a {text} b", question=text, choices=[text, "no"]))

    def control_ids(prompt):
        return [token for token in prompt.token_ids if token in renderer.control.by_id]

    with_eos = prompt_holding(eos_text)
    ordinary = prompt_holding("harbour")
    assert control_ids(with_eos) == control_ids(ordinary)

    # Decoding leaves out the template's own EOS tokens, and keeps the text from the data.
    num_in_data = with_eos.text.count(eos_text) - with_eos.token_ids.count(eos_id)
    assert renderer.decode(with_eos.token_ids).count(eos_text) == num_in_data
    assert renderer.decode(ordinary.token_ids).count("harbour") == ordinary.text.count("harbour")


def test_thinking_is_off_unless_asked_for(tiny_model):
    renderer = renderer_of(tiny_model)
    plain = prompt_of(renderer, ask("a", system="b"))
    assert plain.text == "<|im_start|>system\nb<|im_end|>\n<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    thinking = prompt_of(renderer, ask("a", chat_template_kwargs={"enable_thinking": True}))
    assert thinking.text.endswith("think:\n")


@pytest.fixture
def renderer_without_template(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    return renderer_of(model)


def test_a_model_without_a_template_continues_raw_text(renderer_without_template):
    assert prompt_of(renderer_without_template, ask("the river")).text == "the river"


def test_a_model_without_a_template_refuses_messages(renderer_without_template):
    with pytest.raises(RowError, match="no chat template"):
        render(renderer_without_template, Query(Settings(), messages=[{"role": "user", "content": "a"}]))


def test_a_prompt_that_is_too_long_is_an_error_and_is_not_truncated(pieces_model):
    renderer = renderer_of(pieces_model, max_length=10)
    token_ids = [5] * 6
    assert prompt_of(renderer, Query(Settings(max_tokens=4), prompt_token_ids=token_ids)).token_ids == [5] * 6
    with pytest.raises(RowError, match="6 tokens plus max_tokens 5 exceed the maximum length of 10"):
        render(renderer, Query(Settings(max_tokens=5), prompt_token_ids=token_ids))


def test_a_maximum_length_above_the_models_limit_is_refused(pieces_model):
    with pytest.raises(Refusal, match="more than the model's 1024"):
        renderer_of(pieces_model, max_length=1025)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (ask("a", system="b"), "no system role"),
        (Query(Settings(), prompt_token_ids=[640]), "outside the model's vocab"),  # The last valid id is 639.
    ],
)
def test_input_that_the_model_cannot_take_is_a_row_error(pieces_model, query, message):
    with pytest.raises(RowError, match=message):
        render(renderer_of(pieces_model), query)


@pytest.mark.parametrize(
    ("role", "variables", "left_out"),
    [("tool", None, "message 1, whose role is 'tool'"), ("system", {"tools": [{"name": "f"}]}, "the tools")],
)
def test_input_that_the_template_silently_drops_is_an_error(tiny_model, tmp_path, role, variables, left_out):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    template = "{% for m in messages if m.role in ['system', 'user'] %}{{ m.content }} {% endfor %}"
    (model / "chat_template.jinja").write_text(template)
    messages = [{"role": role, "content": "the"}, {"role": "user", "content": "the"}]
    with pytest.raises(RowError) as caught:
        render(renderer_of(model), Query(Settings(chat_template_kwargs=variables), messages=messages))
    assert f"leaves out {left_out}" in caught.value.problem
