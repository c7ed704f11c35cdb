"""Saves tiny encoders with random weights, in the layouts of sentence-transformers and of transformers."""

import json

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from tests.support.models import SHAPE, WORDS, save_model

MAX_TOKENS = 32
_SPECIAL_TOKENS = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
_VOCABULARY = [*_SPECIAL_TOKENS.values(), *WORDS, "[", "]", "SEP", "query", ":", "homes", "time"]
_BERT = {
    "pad_token_id": 0,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def _save_word_tokenizer(folder):
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(_VOCABULARY)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_max_length=MAX_TOKENS, **_SPECIAL_TOKENS)
    wrapped.save_pretrained(folder)


def _save_bert(model_class, folder, seed=0, family="bert", **options):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, vocab_size=len(_VOCABULARY), initializer_range=0.3, **_BERT | options)
    model = model_class.from_config(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:  # Biases start at 0 and norms at 1, which would hide a mistake in them.
            parameter.data = 0.2 * torch.randn_like(parameter) + name.endswith("weight")
    model.save_pretrained(folder)
    _save_word_tokenizer(folder)
    return folder


def _add_modules(folder, pooling, width, prompts):
    """Write the files that make a network an embedding model: pooling, normalisation and prompts."""
    steps = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
        for index, (path, name) in enumerate(steps)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": MAX_TOKENS}))
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"prompts": prompts}))
    (folder / "1_Pooling").mkdir()
    settings = {"embedding_dimension": width, "pooling_mode": pooling}
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(settings))
    return folder


def save_embedder(folder, seed=0, pooling="mean", **options):
    """Save a BERT that averages its tokens, and has a prompt named "query". `family` may name another model type."""
    _save_bert(AutoModel, folder, seed, **options)
    return _add_modules(folder, pooling, _BERT["hidden_size"], {"query": "query: "})


def save_embedding_decoder(folder):
    """Save a Llama that embeds a text as the state of its last token, as Qwen3-Embedding does."""
    save_model(folder)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, pad_token="<|endoftext|>")
    tokenizer.save_pretrained(folder)
    return _add_modules(folder, "lasttoken", SHAPE["hidden_size"], {})


def save_classifier(folder, labels, **options):
    """Save a BERT with an output for each label."""
    return _save_bert(AutoModelForSequenceClassification, folder, id2label=dict(enumerate(labels)), **options)


def save_reward_model(folder):
    """Save a Llama that gives one score to a chat. Like many such models, its config names no padding token."""
    save_model(folder)
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(folder, num_labels=1, initializer_range=0.2)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    return folder
