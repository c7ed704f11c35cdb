"""Compares batchrun's LoRA adapters with PEFT, and with a slow reference.

An adapter's "placement" says which tokens it acts on: all ("full"), as in PEFT, or those after the document
("question"). In the second case, the "boundary" is `prompt.prefix_length`, the number of tokens that are not adapted.
"""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoTokenizer

from batchrun.checkpoints.adapter_files import find_adapter
from batchrun.core.errors import Refusal
from batchrun.core.requests import Query
from batchrun.core.settings.table import Settings
from batchrun.manifests.documents import DocumentLoader
from batchrun.runtime.kinds import render
from tests.support.engines import (
    Reference,
    answer_all,
    ask,
    assert_matches_transformers,
    engine_of,
    mixed_queries,
    renderer_of,
)
from tests.support.models import edit_json, prose, save_image

UP_PROJ = "model.layers.1.mlp.up_proj"
VISION_END_ID = 4  # The id of <|vision_end|>, which follows an image's tokens.


def save_peft(model, folder, **options):
    """Save a random adapter in PEFT's format. `options` are those of LoraConfig."""
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
    adapted = get_peft_model(Reference(model).model, LoraConfig(**defaults | options))
    torch.manual_seed(0)
    for name, weight in adapted.named_parameters():
        if "lora_" in name:
            weight.data.normal_(std=0.1)
    adapted.save_pretrained(folder)
    return folder


def random_pairs(reference):
    """Return LoRA's (down, up) matrices of rank 3 for every linear module of the layers, except k_proj."""
    torch.manual_seed(0)
    pairs = {}
    for name, module in reference.model.named_modules():
        if isinstance(module, torch.nn.Linear) and "layers" in name and "k_proj" not in name:
            pairs[name] = (torch.randn(module.in_features, 3) / 10, torch.randn(3, module.out_features) / 10)
    return pairs


class AdaptedAfterDocument(Reference):
    """A reference whose adapted modules compute base(x) + 2 * x @ down @ up, from the document's last token onwards."""

    greedy = Reference.slow_greedy  # This calls `logits` for every token, which sets where the adapter starts.

    def __init__(self, folder):
        super().__init__(folder)
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        self._pairs = random_pairs(self)
        for name, (down, up) in self._pairs.items():

            def add_adapter(module, inputs, output, down=down, up=up):
                output[:, self._first_adapted :] += 2 * (inputs[0][:, self._first_adapted :] @ down) @ up

            self.model.get_submodule(name).register_forward_hook(add_adapter)

    def save_adapter(self, path):
        tensors = {}
        for name, (down, up) in self._pairs.items():
            tensors[f"{name}.lora_a"] = down
            tensors[f"{name}.lora_b"] = up
        save_file(tensors, path)

    def logits(self, token_ids):
        text = self._tokenizer.decode(token_ids)
        self._first_adapted = 0
        if "user\nDocument:\n" in text:
            before_question = text[: text.index("\n\nQuestion: ")]
            self._first_adapted = len(self._tokenizer.encode(before_question)) - 1
        return super().logits(token_ids)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("tiny_model", {}),
        ("hybrid_model", {}),
        (
            "tiny_model",
            {
                "target_modules": ["v_proj", "up_proj"],
                "use_rslora": True,
                "rank_pattern": {"up_proj": 2},
                "alpha_pattern": {"layers.1.self_attn.v_proj": 20},
            },
        ),
    ],
)
def test_full_placement_matches_peft(request, tmp_path, model, options):
    model = request.getfixturevalue(model)
    adapter = find_adapter(save_peft(model, tmp_path, **options))
    reference = Reference(model)
    reference.model = PeftModel.from_pretrained(reference.model, tmp_path).base_model.model
    assert_matches_transformers(engine_of(model, adapter=adapter, placement="full"), reference, mixed_queries())


@pytest.mark.parametrize("model", ["tiny_model", "hybrid_model"])
@pytest.mark.parametrize("execution", ["cached", "full"])
def test_question_placement_matches_a_slow_reference(request, tmp_path, model, execution):
    model = request.getfixturevalue(model)
    reference = AdaptedAfterDocument(model)
    reference.save_adapter(tmp_path / "a")
    # Each document is a prefix of the next. So the prompts start with the same token ids, but the adapter starts at a
    # different position in each, and tokens that are adapted in only one of them must not be shared.
    nested = [Query(Settings(), document=prose(0, words), question="the", choices=["a", "b"]) for words in (20, 40, 60)]
    engine = engine_of(model, adapter=find_adapter(tmp_path / "a"), placement="question", execution=execution)
    answers = assert_matches_transformers(engine, reference, [*nested, *mixed_queries(), ask("Document", max_tokens=2)])
    if execution == "cached":
        assert sum(answer.reused_tokens for answer in answers) > 800


def test_the_boundary_counts_image_tokens(vision_model, tmp_path):
    save_image(tmp_path / "0.png", 0)
    text, images = DocumentLoader("text").load({"document": [{"text": "a"}, {"image": "0.png"}]}, tmp_path)
    query = Query(Settings(), document=text, images=images, question="q")
    (prompt,) = render(renderer_of(vision_model, placement="question"), query)
    assert prompt.prefix_length == prompt.token_ids.index(VISION_END_ID) + 1


def test_the_boundary_survives_trailing_white_space(smol):
    renderer = renderer_of(smol, placement="question")
    document = "The end. \n \n"
    (first,) = render(renderer, Query(Settings(), document=document, question="a"))
    (second,) = render(renderer, Query(Settings(), document=document, question="b"))
    assert first.prefix_length == second.prefix_length
    assert renderer.decode(first.token_ids[: first.prefix_length]).rstrip().endswith("The end.")


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({f"{UP_PROJ}.lora_a": (64, 2)}, "only one matrix"),
        ({f"{UP_PROJ}.lora_a": (2, 64), f"{UP_PROJ}.lora_b": (112, 2)}, "the model needs"),
        ({"model.layers.9.mlp.up_proj.lora_a": (64, 2), "model.layers.9.mlp.up_proj.lora_b": (2, 112)}, "layers.9"),
        ({"lm_head.weight": (2, 2)}, "lm_head.weight"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tiny_model, tmp_path, shapes, message):
    save_file({name: torch.ones(shape) for name, shape in shapes.items()}, tmp_path / "a")
    with pytest.raises(Refusal, match=message):
        engine_of(tiny_model, adapter=find_adapter(tmp_path / "a"), placement="full")


@pytest.mark.parametrize(
    "changes", [{"use_dora": True}, {"peft_type": "IA3"}, {"init_lora_weights": "pissa"}, {"modules_to_save": ["x"]}]
)
def test_other_kinds_of_peft_are_refused(tiny_model, tmp_path, changes):
    edit_json(save_peft(tiny_model, tmp_path) / "adapter_config.json", **changes)
    (changed_key,) = changes
    with pytest.raises(Refusal, match=changed_key):
        find_adapter(tmp_path)


@pytest.mark.parametrize("model", ["tiny_model", "hybrid_model"])
def test_int8_matches_transformers_with_torchao_weights_and_takes_an_adapter(request, tmp_path, model, monkeypatch):
    model = request.getfixturevalue(model)
    adapter = find_adapter(save_peft(model, tmp_path))
    # The reference runs in fp32, with the weights that torchao's int8 quantisation gives.
    reference = Reference(model)
    rounded = Reference(model, torch.bfloat16).model
    quantize_(rounded.model.layers, Int8WeightOnlyConfig(set_inductor_config=False))
    for name, module in rounded.model.layers.named_modules():
        if isinstance(module, torch.nn.Linear):
            dequantised = module.weight.qdata * module.weight.scale.float()
            reference.model.model.layers.get_submodule(name).weight.data = dequantised
    reference.model = PeftModel.from_pretrained(reference.model, tmp_path).base_model.model
    queries = [query for query in mixed_queries() if query.choices]

    def int8_engine(**options):
        return engine_of(model, "int8", adapter=adapter, placement="full", **options)

    # The int8 matrix product has a separate code path for few tokens, so try both short and long forward passes.
    native_runs = [answer_all(int8_engine(step_tokens=step_tokens), queries) for step_tokens in (16, 1024)]
    # Without native bf16 the engine computes in fp32, which is exact enough to compare with the reference.
    monkeypatch.setattr("batchrun.runtime.loading.has_native_bf16", lambda device: False)
    exact_answers = assert_matches_transformers(int8_engine(), reference, queries)
    for native_answers in native_runs:
        for native, exact in zip(native_answers, exact_answers, strict=True):
            assert native.probabilities == pytest.approx(exact.probabilities, abs=0.05)
