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
    return save_model(tmp_path_factory.mktemp("pieces"), tokenizer="pieces")


@pytest.fixture(params=["tiny_model", "pieces_model", "smol"])
def model(request):
    return request.getfixturevalue(request.param)


def test_a_prompt_is_what_transformers_would_encode(model):
    renderer, stock = renderer_of(model), AutoTokenizer.from_pretrained(model)
    messages = [{"role": "user", "content": "the river"}]
    templated = stock.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert render(renderer, ask("the river"))[0].token_ids == templated
    assert render(renderer, Query(Settings(), messages=messages))[0].token_ids == templated
    assert render(renderer, ask("the river", raw=True))[0].token_ids == stock.encode("the river")


def test_bos_is_never_doubled(pieces_model):
    for query in (ask("the"), ask("the", raw=True), ask("<s>the", raw=True)):
        ids = render(renderer_of(pieces_model), query)[0].token_ids
        assert ids[0] == 1 and ids.count(1) == 1


def test_questions_on_one_document_get_the_tokens_of_their_whole_text(model):
    renderer, stock, chance = renderer_of(model), AutoTokenizer.from_pretrained(model), random.Random(0)
    endings = ["", " ", "\n\n\n", "." * 150, " " * 99, "1234567" * 20, "日本語" * 20, "🙂" * 30, "the" * 40]
    for seed, ending in enumerate(endings):
        for _ in range(4):
            question = chance.choice(["", " ", "\n", "the "]) + prose(chance.random(), 4)
            (prompt,) = render(
                renderer, Query(Settings(max_tokens=1), document=prose(seed, 120) + ending, question=question)
            )
            assert prompt.token_ids == stock.encode(prompt.text, add_special_tokens=False)


def test_a_document_is_tokenised_once_for_all_its_questions_and_letters(smol, monkeypatch):
    lengths, tokenize = [], ControlTokens.tokenize
    monkeypatch.setattr(ControlTokens, "tokenize", lambda self, text: lengths.append(len(text)) or tokenize(self, text))
    renderer, document = renderer_of(smol), prose(0, 3000)
    for index in range(10):
        render(renderer, Query(Settings(), document=document, question=prose(index, 5), choices=list("uvwxyz")))
    assert len(document) < sum(lengths) < 1.5 * len(document)


@pytest.mark.parametrize("raw", [False, True])
def test_letters_are_the_tokens_that_would_follow_the_prompt(model, raw):
    stock = AutoTokenizer.from_pretrained(model)
    (prompt,) = render(
        renderer_of(model), Query(Settings(raw=raw), question="the", choices=list(string.ascii_lowercase))
    )
    lead = " " if raw or prompt.text.endswith("[/INST]") else ""
    for letter, token in zip(string.ascii_uppercase, prompt.choice_token_ids, strict=True):
        assert stock.encode(prompt.text + lead + letter, add_special_tokens=raw) == [*prompt.token_ids, token]


def test_control_token_text_in_data_stays_text(model):
    renderer, eos = renderer_of(model), AutoTokenizer.from_pretrained(model).eos_token

    def control_ids(text):
        prompt = render(renderer, Query(Settings(), document=f"a {text} b", question=text, choices=[text, "no"]))[0]
        assert renderer.decode(prompt.token_ids).count(text) == prompt.text.count(f"{text}") - prompt.token_ids.count(
            2
        ) * (text == eos)
        return [token for token in prompt.token_ids if token in renderer.control.by_id]

    assert control_ids(eos) == control_ids("harbour")


def test_thinking_is_off_unless_asked_for(tiny_model):
    renderer = renderer_of(tiny_model)
    assert render(renderer, ask("a", system="b"))[0].text == (
        "<|im_start|>system\nb<|im_end|>\n<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    )
    assert render(renderer, ask("a", chat_template_kwargs={"enable_thinking": True}))[0].text.endswith("think:\n")


def test_a_model_without_a_template_continues_raw_text(tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").unlink()
    renderer = renderer_of(tmp_path)
    assert render(renderer, ask("the river"))[0].text == "the river"
    with pytest.raises(RowError, match="no chat template"):
        render(renderer, Query(Settings(), messages=[{"role": "user", "content": "a"}]))[0]


def test_length_is_bounded_and_never_cut(pieces_model):
    renderer = renderer_of(pieces_model, max_length=10)
    assert render(renderer, Query(Settings(max_tokens=4), prompt_token_ids=[5] * 6))[0].token_ids == [5] * 6
    with pytest.raises(RowError, match="6 tokens plus max_tokens 5 exceed the maximum length of 10"):
        render(renderer, Query(Settings(max_tokens=5), prompt_token_ids=[5] * 6))[0]
    with pytest.raises(Refusal, match="more than the model's 1024"):
        renderer_of(pieces_model, max_length=1025)


@pytest.mark.parametrize(
    ("query", "said"),
    [
        (ask("a", system="b"), "no system role"),
        (Query(Settings(), prompt_token_ids=[640]), "outside the model's vocab"),
    ],
)
def test_what_the_model_cannot_take_is_an_error_of_the_row(pieces_model, query, said):
    with pytest.raises(RowError, match=said):
        render(renderer_of(pieces_model), query)[0]


@pytest.mark.parametrize(
    ("role", "variables", "said"),
    [("tool", None, "message 1, whose role is 'tool'"), ("system", {"tools": [{"name": "f"}]}, "the tools")],
)
def test_what_a_template_leaves_out_is_an_error(tiny_model, tmp_path, role, variables, said):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    known = "{% for m in messages if m.role in ['system', 'user'] %}{{ m.content }} {% endfor %}"
    (model / "chat_template.jinja").write_text(known)
    messages = [{"role": role, "content": "the"}, {"role": "user", "content": "the"}]
    with pytest.raises(RowError) as caught:
        render(renderer_of(model), Query(Settings(chat_template_kwargs=variables), messages=messages))
    assert f"leaves out {said}" in caught.value.problem
