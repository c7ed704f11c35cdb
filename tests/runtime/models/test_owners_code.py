"""Quazimoto checkpoints, with a stand-in for the owner's code, and the SpikeWhale tokenizer."""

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
KEYS = [*SPECIAL, *(chr(byte) for byte in range(256) if byte != 7), "a" * 9, "a" * 3, ".*", "\n\n", "the r"]
KEYS += [(space + word).encode().decode("latin-1") for word in WORDS for space in ("", " ") if len(space + word) > 1]
VOCAB = {key: index for index, key in enumerate(dict.fromkeys(KEYS))}
TOKENIZER = {"vocab": VOCAB, "vocab_size": len(VOCAB), "max_token_len": 8, "special_tokens": [*SPECIAL[4:], "<absent>"]}


def slow_encode(text):
    ids = []
    for piece in re.split(f"({'|'.join(map(re.escape, SPECIAL))})", text):
        rest = piece.encode().decode("latin-1")
        while rest:
            size = len(rest) if piece in SPECIAL else next((n for n in range(8, 0, -1) if rest[:n] in VOCAB), 1)
            ids.append(VOCAB.get(rest[:size], VOCAB["<unk>"]))
            rest = rest[size:]
    return ids


def test_the_tokenizer_takes_the_longest_key_and_decodes_back():
    tokenizer, chance = spikewhale_tokenizer(TOKENIZER), random.Random(0)
    pieces = [*WORDS, *SPECIAL, " ", " ", "\n", "aaaa", ".*", "\x07", "🙂", "<eo", "\xad", "\x00", "<absent>"]
    for _ in range(300):
        text = "".join(chance.choices(pieces, k=chance.randrange(12)))
        assert tokenizer.encode(text).ids == slow_encode(text)
        assert tokenizer.decode(slow_encode(text), skip_special_tokens=False) == text.replace("\x07", "<unk>")
    assert tokenizer.decode([VOCAB["\xe6"], VOCAB["<eos>"], VOCAB["a"]]) == "\ufffda"


def save_quazimoto(folder, is_hybrid=False, **changes):
    torch.manual_seed(0)
    stored = {"vocab_size": len(VOCAB), "block_size": 64, "use_mtp": True, "mtp_layers": 2}
    net = quazimoto.QuazimotoLM(
        quazimoto.QuazimotoConfig(**stored, use_morphable=is_hybrid, use_triattention=is_hybrid)
    )
    content = {"model": net.state_dict(), "family_config": stored, "vocab_size": len(VOCAB)}
    if is_hybrid:
        net.layers[1].attn.mode = "lin"
        content["model"] = {name: each for name, each in content["model"].items() if not name.startswith("triattn")}
        content |= {"modes": ["full", "lin"], "triattn": {"budget": 99}, "triattn_stats": net.triattn.state_dict()}
    torch.save(content | changes, folder / "model.pt")
    (folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    shutil.copy(quazimoto.__file__, folder / "model.py")
    return net.requires_grad_(False)


def engine_in(folder, **options):
    return batchrun.Engine(folder / "model.pt", model_code=folder / "model.py", **options)


def greedy(net, ids, count):
    for _ in range(count):
        ids = [*ids, net(torch.tensor([ids[-64:]]))[0][0, -1].argmax().item()]
    return ids[-count:]


def chat(text):
    return slow_encode(f"<|im_start|><|user|>\n{text}<|im_end|>\n<|im_start|><|assistant|>\n")


@pytest.mark.parametrize("is_hybrid", [False, True])
def test_answers_are_those_of_the_owners_network(is_hybrid, tmp_path):
    net, engine = save_quazimoto(tmp_path, is_hybrid), engine_in(tmp_path)
    texts = [prose(seed, 4) for seed in range(3)]
    *written, decided = engine.run(
        [*({"prompt": x} for x in texts), {"question": "a", "choices": ["a", "of"]}], max_tokens=9
    )
    assert [row["token_ids"] for row in written] == [greedy(net, chat(text), 9) for text in texts]
    logits = net(torch.tensor([chat("Question: a\nA. a\nB. of\nAnswer with the letter only.")]))[0][0, -1]
    assert decided["logits"] == pytest.approx(logits[[VOCAB["A"], VOCAB["B"]]].tolist(), abs=1e-5)
    expected = greedy(net, chat(texts[0]), 9)
    (stopped,) = engine.run([{"prompt": texts[0], "stop_token_ids": [expected[2]]}], max_tokens=9)
    assert stopped["token_ids"] == expected[: expected.index(expected[2]) + 1]


def test_a_window_goes_past_the_block_size_and_only_a_chat_ends_at_its_own_token(tmp_path):
    net = save_quazimoto(tmp_path)
    (row,) = engine_in(tmp_path).run([{"prompt": "the"}], max_tokens=70, window=64, ignore_eos=True)
    assert row["token_ids"] == greedy(net, chat("the"), 70)
    net.head.bias[VOCAB["<|im_end|>"]] = 99
    save_quazimoto(tmp_path, model=net.state_dict())
    rows = engine_in(tmp_path).run([{"prompt": "the"}, {"prompt": "the", "raw": True}], max_tokens=3)
    assert [each["finish_reason"] for each in rows] == ["eos", "length"]


def test_a_hybrid_samples_from_each_requests_own_stream_and_refuses_what_it_would_ignore(tmp_path):
    save_quazimoto(tmp_path, is_hybrid=True)
    engine = engine_in(tmp_path)
    config = engine._session.engine.network.net.config
    assert (config.morph_k_full, config.triattn_budget, config.triattn_window) == (4, 99, 128)
    requests = [{"id": name, "prompt": "the", "temperature": 1, "max_tokens": 6} for name in "ab"]
    forwards, backwards = ([row["token_ids"] for row in engine.run(each)] for each in (requests, requests[::-1]))
    assert forwards == backwards[::-1] and forwards[0] != forwards[1]
    for setting in ({"top_p": 0.9}, {"repetition_penalty": 1.1}, {"preset": "anti-drift"}, {"regex": "a"}):
        assert engine.run(requests[:1], **setting)[0]["error_code"] == "unsupported"


def test_missing_weights_and_another_vocabulary_are_refused(tmp_path):
    weights = save_quazimoto(tmp_path).state_dict()
    del weights["head.bias"]
    for changes, message in [({"model": weights}, "head.bias is missing"), ({"vocab_size": 5}, "one vocab_size")]:
        save_quazimoto(tmp_path, **changes)
        with pytest.raises(Refusal, match=message):
            engine_in(tmp_path)


def test_code_runs_only_when_named_and_is_part_of_the_identity(tmp_path):
    save_quazimoto(tmp_path)
    job = JobFolder(tmp_path, tmp_path / "model.pt")
    job.write([{"id": 1, "prompt": "the", "max_tokens": 2}])
    job.run(status=2)
    assert "--model-code FILE" in job.log
    assert job.run("--model-code", tmp_path / "model.py")["computed"] == 1
    assert f"--model-code={tmp_path}/model.py" in job.status("--max-tokens", 1, "--system", "x")["command"]
    with (tmp_path / "model.py").open("a") as file:
        print("# edited", file=file)
    job.run("--model-code", tmp_path / "model.py", status=2)
    assert "differ from this run in: model_code" in job.log
