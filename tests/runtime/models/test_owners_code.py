"""Tests Quazimoto checkpoints and their tokenizer, SpikeWhale.

A Quazimoto model's network is defined in a model.py from its author (the "owner"), which batchrun runs only if
--model-code names it. These tests use a small stand-in for that file. A "hybrid" checkpoint mixes kinds of attention,
and can generate only through the decoding loop in model.py.

SpikeWhale is greedy: at each position it takes the longest matching key (token text) of its vocabulary.
"""

import json
import random
import re
import shutil

import pytest
import torch

import batchrun
from batchrun.core.errors import Refusal
from batchrun.runtime.prompts.spikewhale import spikewhale_tokenizer
from tests.support import quazimoto
from tests.support.command import JobFolder
from tests.support.models import WORDS, prose

SPECIAL = ["<pad>", "<unk>", "<bos>", "<eos>", "<|im_start|>", "<|im_end|>", "<|system|>", "<|user|>", "<|assistant|>"]
MAX_TOKEN_LENGTH = 8
BLOCK_SIZE = 64  # The model's context length, in tokens.


def as_key(text):
    """Spell a text as the tokenizer's keys are spelt: one character for each byte."""
    return text.encode().decode("latin-1")


def make_vocab():
    """Return a vocabulary that lacks the byte 7, and has one key that is too long to be used."""
    single_bytes = [chr(byte) for byte in range(256) if byte != 7]
    keys = [*SPECIAL, *single_bytes, "a" * (MAX_TOKEN_LENGTH + 1), "aaa", ".*", "\n\n", "the r"]
    for word in WORDS:
        keys += [as_key(text) for text in (word, f" {word}") if len(text) > 1]
    return {key: index for index, key in enumerate(dict.fromkeys(keys))}


VOCAB = make_vocab()
TOKENIZER = {
    "vocab": VOCAB,
    "vocab_size": len(VOCAB),
    "max_token_len": MAX_TOKEN_LENGTH,
    # The first four special tokens need not be listed. "<absent>" is listed, but is not in the vocabulary.
    "special_tokens": [*SPECIAL[4:], "<absent>"],
}


def slow_encode(text):
    """Tokenise by always taking the longest key, with special tokens split off first."""
    any_special = "|".join(map(re.escape, SPECIAL))
    ids = []
    for piece in re.split(f"({any_special})", text):  # The parentheses keep the special tokens among the pieces.
        if piece in SPECIAL:
            ids.append(VOCAB[piece])
            continue
        rest = as_key(piece)
        while rest:
            length = MAX_TOKEN_LENGTH
            while length > 1 and rest[:length] not in VOCAB:
                length -= 1
            ids.append(VOCAB.get(rest[:length], VOCAB["<unk>"]))
            rest = rest[length:]
    return ids


def test_the_tokenizer_takes_the_longest_key_and_decodes_back():
    tokenizer = spikewhale_tokenizer(TOKENIZER)
    rng = random.Random(0)
    pieces = [*WORDS, *SPECIAL, " ", " ", "\n", "aaaa", ".*", "\x07", "🙂", "<eo", "\xad", "\x00", "<absent>"]
    for _ in range(300):
        text = "".join(rng.choices(pieces, k=rng.randrange(12)))
        assert tokenizer.encode(text).ids == slow_encode(text)
        assert tokenizer.decode(slow_encode(text), skip_special_tokens=False) == text.replace("\x07", "<unk>")


def test_an_incomplete_character_is_decoded_as_the_replacement_character():
    tokenizer = spikewhale_tokenizer(TOKENIZER)
    assert tokenizer.decode([VOCAB["\xe6"], VOCAB["<eos>"], VOCAB["a"]]) == "\ufffd" + "a"


def save_quazimoto(folder, is_hybrid=False, **changes):
    """Save a checkpoint with its code and tokenizer, and return its network. `changes` overrides its entries."""
    torch.manual_seed(0)
    stored = {"vocab_size": len(VOCAB), "block_size": BLOCK_SIZE, "use_mtp": True, "mtp_layers": 2}
    config = quazimoto.QuazimotoConfig(**stored, use_morphable=is_hybrid, use_triattention=is_hybrid)
    net = quazimoto.QuazimotoLM(config)
    content = {"model": net.state_dict(), "family_config": stored, "vocab_size": len(VOCAB)}
    if is_hybrid:
        # A hybrid's file lists each layer's attention mode. It stores the `triattn` weights under their own key.
        net.layers[1].attn.mode = "lin"
        content["model"] = {name: tensor for name, tensor in content["model"].items() if not name.startswith("triattn")}
        content |= {"modes": ["full", "lin"], "triattn": {"budget": 99}, "triattn_stats": net.triattn.state_dict()}
    torch.save(content | changes, folder / "model.pt")
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    shutil.copy(quazimoto.__file__, folder / "model.py")
    return net.requires_grad_(False)


def engine_in(folder, **options):
    return batchrun.Engine(folder / "model.pt", model_code=folder / "model.py", **options)


def next_logits(net, ids):
    logits, *_ = net(torch.tensor([ids]))
    return logits[0, -1]


def greedy(net, ids, count):
    """Return the next `count` tokens, each predicted from at most the last BLOCK_SIZE tokens."""
    for _ in range(count):
        token = next_logits(net, ids[-BLOCK_SIZE:]).argmax().item()
        ids = [*ids, token]
    return ids[-count:]


def chat(text):
    """Return the token ids of the chat prompt for this message."""
    return slow_encode(f"<|im_start|><|user|>\n{text}<|im_end|>\n<|im_start|><|assistant|>\n")


@pytest.fixture(scope="module", params=["plain", "hybrid"])
def net_and_engine(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quazimoto")
    net = save_quazimoto(folder, is_hybrid=request.param == "hybrid")
    return net, engine_in(folder)


def test_answers_are_those_of_the_owners_network(net_and_engine):
    net, engine = net_and_engine
    texts = [prose(seed, 4) for seed in range(3)]
    requests = [{"prompt": text} for text in texts] + [{"question": "a", "choices": ["a", "of"]}]
    *generations, decision = engine.run(requests, max_tokens=9)
    assert [row["token_ids"] for row in generations] == [greedy(net, chat(text), 9) for text in texts]
    logits = next_logits(net, chat("Question: a\nA. a\nB. of\nAnswer with the letter only."))
    assert decision["logits"] == pytest.approx(logits[[VOCAB["A"], VOCAB["B"]]].tolist(), abs=1e-5)


def test_a_stop_token_ends_a_generation(net_and_engine):
    net, engine = net_and_engine
    text = prose(0, 4)
    unstopped = greedy(net, chat(text), 9)
    stop_token = unstopped[2]
    (row,) = engine.run([{"prompt": text, "stop_token_ids": [stop_token]}], max_tokens=9)
    assert row["token_ids"] == unstopped[: unstopped.index(stop_token) + 1]


def test_a_window_goes_past_the_block_size(tmp_path):
    net = save_quazimoto(tmp_path)
    (row,) = engine_in(tmp_path).run([{"prompt": "the"}], max_tokens=70, window=BLOCK_SIZE, ignore_eos=True)
    assert row["token_ids"] == greedy(net, chat("the"), 70)


def test_the_end_of_turn_token_ends_a_chat_but_not_a_raw_prompt(tmp_path):
    net = save_quazimoto(tmp_path)
    net.head.bias[VOCAB["<|im_end|>"]] = 99  # Make the model always predict this token.
    save_quazimoto(tmp_path, model=net.state_dict())
    rows = engine_in(tmp_path).run([{"prompt": "the"}, {"prompt": "the", "raw": True}], max_tokens=3)
    assert [row["finish_reason"] for row in rows] == ["eos", "length"]


@pytest.fixture(scope="module")
def hybrid_engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    save_quazimoto(folder, is_hybrid=True)
    return engine_in(folder)


def sampling_request(request_id):
    return {"id": request_id, "prompt": "the", "temperature": 1, "max_tokens": 6}


def test_a_hybrids_config_is_completed_from_its_file_and_from_defaults(hybrid_engine):
    config = hybrid_engine._session.engine.network.net.config
    assert config.triattn_budget == 99  # This is from the file, and the next two are defaults.
    assert config.triattn_window == 128
    assert config.morph_k_full == 4


def test_a_hybrid_has_a_separate_random_stream_for_each_request(hybrid_engine):
    requests = [sampling_request("a"), sampling_request("b")]
    forwards = [row["token_ids"] for row in hybrid_engine.run(requests)]
    backwards = [row["token_ids"] for row in hybrid_engine.run(requests[::-1])]
    assert forwards == backwards[::-1]
    assert forwards[0] != forwards[1]


@pytest.mark.parametrize(
    "setting", [{"top_p": 0.9}, {"repetition_penalty": 1.1}, {"preset": "anti-drift"}, {"regex": "a"}]
)
def test_a_hybrid_refuses_a_setting_that_it_would_ignore(hybrid_engine, setting):
    (row,) = hybrid_engine.run([sampling_request("a")], **setting)
    assert row["error_code"] == "unsupported"


def test_a_missing_weight_is_refused(tmp_path):
    weights = save_quazimoto(tmp_path).state_dict()
    del weights["head.bias"]
    save_quazimoto(tmp_path, model=weights)
    with pytest.raises(Refusal, match=r"head\.bias is missing"):
        engine_in(tmp_path)


def test_vocabulary_sizes_that_disagree_are_refused(tmp_path):
    save_quazimoto(tmp_path, vocab_size=5)
    with pytest.raises(Refusal, match="one vocab_size"):
        engine_in(tmp_path)


def test_model_code_runs_only_when_named_and_editing_it_blocks_a_resume(tmp_path):
    save_quazimoto(tmp_path)
    job = JobFolder(tmp_path, tmp_path / "model.pt")
    job.write([{"id": 1, "prompt": "the", "max_tokens": 2}])
    job.run(status=2)
    assert "--model-code FILE" in job.log
    assert job.run("--model-code", tmp_path / "model.py")["computed"] == 1
    # The command that `batchrun status` suggests must keep the flag.
    assert f"--model-code={tmp_path}/model.py" in job.status("--max-tokens", 1, "--system", "x")["command"]
    with (tmp_path / "model.py").open("a") as file:
        print("# edited", file=file)
    job.run("--model-code", tmp_path / "model.py", status=2)
    assert "differ from this run in: model_code" in job.log
