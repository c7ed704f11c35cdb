"""Tests loading a tokenizer from a model's folder, and from the Hugging Face Hub's cache.

"Tekken" is Mistral's tokenizer format, which is stored as tekken.json. The "model identity" is the set of digests that
an output folder records, so that a rerun can tell whether the model has changed.
"""

import base64
import json
import shutil

import pytest
from huggingface_hub import constants
from transformers import AutoTokenizer

from batchrun.checkpoints.checkpoint import find_checkpoint
from batchrun.checkpoints.digests import tokenizer_digest
from batchrun.core.errors import Refusal
from batchrun.io.folder import OutputFolder
from batchrun.jobs.command_line import job_from
from batchrun.jobs.plan import MODEL_IDENTITY_PIN
from batchrun.jobs.resume.model_identity import initial_model_identity, load_config_for
from batchrun.runtime.kinds import render
from batchrun.runtime.prompts.tekken import TEKKEN_PATTERN
from batchrun.runtime.prompts.tokenizer_files import load_tokenizer
from tests.support.engines import ask, renderer_of
from tests.support.models import INSTRUCT, edit_json

COMMIT = "c" * 40


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def encoded(checkpoint, text):
    return load_tokenizer(checkpoint, day=None).backend.encode(text).ids


def write_tekken(folder, words):
    """Write a tekken.json with six special tokens, then the 256 bytes, and then `words`."""
    pieces = [bytes([byte]) for byte in range(256)] + words
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
    content = {
        "config": {"pattern": TEKKEN_PATTERN, "default_num_special_tokens": len(special), "version": "v3"},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)],
        "special_tokens": [{"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(special)],
    }
    (folder / "tekken.json").write_text(json.dumps(content))


def test_tekken_beside_a_tokenizer_is_not_handed_to_mistral_common(model, monkeypatch):
    edit_json(model / "config.json", model_type="mistral")
    before = tokenizer_digest(find_checkpoint(str(model), revision=None))
    expected = encoded(find_checkpoint(str(model), revision=None), "the rent")

    # This is what transformers does on finding that mistral-common is installed.
    auto_module = "transformers.models.auto.tokenization_auto"
    monkeypatch.setattr(f"{auto_module}.TOKENIZER_MAPPING_NAMES", {"mistral": "MistralCommonBackend"})
    monkeypatch.setattr(f"{auto_module}._use_mistral_format", lambda *arguments, **options: True)
    write_tekken(model, [])
    checkpoint = find_checkpoint(str(model), revision=None)
    assert encoded(checkpoint, "the rent") == expected
    assert tokenizer_digest(checkpoint) == before


@pytest.fixture
def tekken_checkpoint(model):
    """Return a checkpoint whose only vocabulary file is tekken.json."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (model / name).unlink()
    (model / "chat_template.jinja").write_text(INSTRUCT)
    write_tekken(model, [b"he"])
    return find_checkpoint(str(model), revision=None)


def test_tekken_alone_is_the_tokenizer(tekken_checkpoint):
    # These are the token ids of <s>, [INST], the byte 0 and "he".
    bos = 1
    inst = 3
    first_byte = 6
    first_word = first_byte + 256
    assert encoded(tekken_checkpoint, "[INST]the") == [bos, inst, first_byte + ord("t"), first_word]


def test_tekken_alone_is_in_the_tokenizers_digest(tekken_checkpoint, model):
    before = tokenizer_digest(tekken_checkpoint)
    write_tekken(model, [b"th"])
    assert tokenizer_digest(tekken_checkpoint) != before


def test_the_templates_end_of_turn_ends_a_reply_though_no_file_lists_it(model):
    # Remove <|im_end|> from every list of EOS tokens. Id 0 is <|endoftext|>, and 9999 is outside the vocabulary.
    for name in ("config.json", "generation_config.json"):
        edit_json(model / name, eos_token_id=[0, 9999])
    edit_json(model / "tokenizer_config.json", eos_token="<|endoftext|>")
    renderer = renderer_of(model)
    assert renderer.eos_token_ids == {0}
    (chat_prompt,) = render(renderer, ask("the"))
    # `extra_end_token_ids` holds the tokens that end this prompt's reply, besides EOS.
    assert chat_prompt.extra_end_token_ids == {renderer.tokenizer.token_to_id("<|im_end|>")}
    (raw_prompt,) = render(renderer, ask("the", raw=True))
    assert not raw_prompt.extra_end_token_ids


@pytest.mark.parametrize(
    ("end", "header", "ends_reply"), [("<turn|>", "", True), ("<|end|>", "", True), ("<|end|>", "<|channel|>", False)]
)
def test_the_ends_of_turn_of_gemma4_and_phi_end_a_reply_but_that_of_a_channel_does_not(model, end, header, ends_reply):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens([end], special_tokens=True)
    tokenizer.chat_template = "{% for m in messages %}" + header + "{{ m.content }}" + end + "{% endfor %}"
    tokenizer.save_pretrained(model)
    edit_json(model / "config.json", vocab_size=len(tokenizer))
    (prompt,) = render(renderer_of(model), ask("the"))
    assert (tokenizer.convert_tokens_to_ids(end) in prompt.extra_end_token_ids) == ends_reply


@pytest.fixture
def snapshot(tiny_model, tmp_path, monkeypatch):
    """Put a model in an offline Hub cache, and return its snapshot folder.

    The cached file listing also names merges.txt, which has not been downloaded and which batchrun does not need.
    """
    repository = tmp_path / "cache" / "models--owner--tiny"
    folder = shutil.copytree(tiny_model, repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    tree_cache = pytest.importorskip("huggingface_hub._tree_cache")
    names = ["merges.txt", *(path.name for path in folder.iterdir())]
    listing = {name: tree_cache.TreeCacheEntry(size=1, blob_id="b" * 40) for name in names}
    tree_cache.write_tree_cache(str(repository), COMMIT, listing)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return folder


def test_an_offline_cache_may_lack_only_files_that_are_not_read(snapshot):
    assert find_checkpoint("owner/tiny", revision=None).folder == snapshot
    (snapshot / "chat_template.jinja").unlink()
    with pytest.raises(Refusal, match="could not be fetched"):
        find_checkpoint("owner/tiny", revision=None)


def test_an_output_stays_valid_when_unneeded_files_are_downloaded_later(snapshot, tmp_path):
    output = OutputFolder(tmp_path / "results")
    job = job_from({"manifest": [], "model": "owner/tiny", "output": output.path})
    # Record the model identity in the output folder, as a first run would.
    identity = output.pin(MODEL_IDENTITY_PIN, initial_model_identity(load_config_for(job, output), "fp32"))

    (snapshot / "merges.txt").write_text("t h")
    assert initial_model_identity(load_config_for(job, output), "fp32") == identity
    edit_json(snapshot / "tokenizer.json", normalizer={"type": "Lowercase"})
    assert initial_model_identity(load_config_for(job, output), "fp32")["tokenizer"] != identity["tokenizer"]
