"""Every tokenizer class that transformers has for a causal model, loaded from small files that are made here."""

import base64
import io
import json
import string
from functools import cache

import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

# transformers 4 names a slow and a fast class for each model, and 5 names one.
_NAMED = [TOKENIZER_MAPPING_NAMES.get(model) for model in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
CLASS_NAMES = sorted({name for each in _NAMED for name in (each if isinstance(each, tuple) else [each]) if name})

_CHARACTERS = [*string.ascii_letters, *string.digits, *string.punctuation]
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", "<|endoftext|>"]
_MERGES = [("t", "h"), ("th", "e"), ("i", "n"), ("Ġ", "the"), ("▁", "the"), ("Ġ", "i"), ("▁", "i"), ("s", "h")]
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]


def _numbered(*tokens):
    return {token: id_ for id_, token in enumerate(dict.fromkeys([*_SPECIAL, *tokens]))}


def _pairs_vocabulary():
    """With the marks that each kind of BPE has for spaces and the ends of words."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "▁", *map("".join, _MERGES)]
    return _numbered(*(piece + mark for mark in ("", "</w>", "@@") for piece in pieces), *_BYTES)


def _word_pieces():
    layout = ["</_>", "</n>", "<d>", "</d>", "<SP>", "<BR>", "<TAB>", *(f"<|byte{byte}|>" for byte in range(256))]
    return _numbered(*layout, *(mark + piece for mark in ("", "##") for piece in [*_CHARACTERS, "the", "in", "mint"]))


@cache
def _sentencepiece(kind):
    lines = ["the mint is in the shade", "which herb likes the shade", " ".join(_CHARACTERS)]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type=kind,
        vocab_size=400,
        hard_vocab_limit=False,
        byte_fallback=kind == "bpe",
        character_coverage=1,
        minloglevel=2,
    )
    return model.getvalue()


def _whole_tokenizer(kind):
    if kind is models.Unigram:
        pieces = [*_SPECIAL, "▁", "▁the", "in", *_CHARACTERS]
        return Tokenizer(kind([(piece, 0.0 if piece in _SPECIAL else -1.0) for piece in pieces], 3)).to_str()
    core = Tokenizer(kind(_word_pieces()) if kind is models.WordPiece else models.BPE(_pairs_vocabulary(), _MERGES))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return core.to_str()


def _model_of(cls):
    return models.Unigram if cls.__name__ == "CamembertTokenizer" else getattr(cls, "model", None)


def _content(cls, argument, name):
    if name.endswith((".model", ".spm")) or cls.__name__ == "XLMProphetNetTokenizer":
        is_bpe = cls.__name__.startswith(("Llama", "CodeLlama", "Gemma", "Reformer", "GPTSw3"))
        return _sentencepiece("bpe" if is_bpe else "unigram")
    if argument == "merges_file":
        return "#version: 0.2\n" + "".join(f"{first} {second}\n" for first, second in _MERGES)
    if argument == "emoji_file":
        return json.dumps({"emoji": {}, "emoji_inv": {}})
    if cls.__name__ == "MarianTokenizer":
        model = sentencepiece.SentencePieceProcessor(model_proto=_sentencepiece("unigram"))
        return json.dumps(_numbered(*model.id_to_piece(list(range(len(model))))))
    return json.dumps(_pairs_vocabulary()) if name.endswith(".json") else "\n".join(_word_pieces()) + "\n"


def _mistral(cls, folder):
    pieces = [*(bytes([byte]) for byte in range(256)), b"th", b"the"]
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    sizes = {"num_vocab_tokens": 258, "default_vocab_size": 358, "default_num_special_tokens": 100}
    config = {"pattern": r" ?\p{L}+|\s+|[^\s\p{L}]", "version": "v3", **sizes}
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocabulary}))
    return cls(folder / "tekken.json")


def small_tokenizer(class_name, folder):
    """Raises ImportError where the class needs a package that is not installed."""
    cls = tokenizer_class_from_name(class_name)
    if class_name.startswith("MistralCommon"):
        return _mistral(cls, folder)
    # transformers 4 converts a slow class's files, and 5 puts each class's own steps around tokenizer.json's model.
    if issubclass(cls, PreTrainedTokenizerFast) and not getattr(cls, "slow_tokenizer_class", None):
        files = {"tokenizer.json": _whole_tokenizer(_model_of(cls))}
    else:
        wanted = cls.vocab_files_names.items()
        unneeded = ("tokenizer_file", "pretrained_vocab_file", "pretrained_vocab_file_torch")
        files = {name: _content(cls, argument, name) for argument, name in wanted if argument not in unneeded}
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return cls.from_pretrained(folder)
