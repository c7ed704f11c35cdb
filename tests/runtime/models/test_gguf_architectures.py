"""Runs tiny files that the converter of llama.cpp wrote, against the logits of their originals in transformers."""

import pytest
from safetensors.torch import load_file

from batchrun.checkpoints import gguf_file
from batchrun.core.errors import Refusal
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.runtime.models.config import read_config
from batchrun.runtime.models.quantised import gguf_architectures
from tests.fixtures.gguf.make import FOLDER, MODELS, PROMPTS
from tests.support.engines import answer_all, engine_of


@pytest.mark.parametrize("kernels", ["auto", "plain"])
@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_gives_the_logits_of_its_original(name, kernels):
    engine = engine_of(FOLDER / f"{name}.gguf", kernels=kernels, cache_bytes=10_000_000)
    settings = Settings(max_tokens=1, logprobs=20)
    answers = answer_all(engine, [Query(settings, prompt_token_ids=prompt) for prompt in PROMPTS])
    for answer, logits in zip(answers, load_file(FOLDER / "logits.safetensors")[name], strict=True):
        expected = logits.log_softmax(0).topk(20)
        (likeliest,) = answer.top_logprobs
        assert answer.token_ids == expected.indices[:1].tolist()
        assert [entry["logprob"] for entry in likeliest] == pytest.approx(expected.values.tolist(), abs=2e-4)


def test_every_architecture_that_is_accepted_can_be_translated():
    assert set(gguf_file.ARCHITECTURES) == set(gguf_architectures.ARCHITECTURES)


def test_a_file_that_lacks_an_option_of_its_architecture_is_refused():
    checkpoint = gguf_file.find_gguf(str(FOLDER / "qwen3.5.gguf"), revision=None, tokenizer=None)
    del checkpoint.metadata["qwen35.ssm.state_size"]
    with pytest.raises(Refusal, match=r"it lacks ssm\.state_size"):
        read_config(checkpoint)
