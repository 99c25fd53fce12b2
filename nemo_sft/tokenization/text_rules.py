"""The rules by which a tokenizer normalises and splits text, and which version of them is the model's own.

A model is pre-trained and served with the rules in its `tokenizer.json`. transformers 5 takes only the vocabulary from
that file, and rebuilds the rules from the tokenizer's class. A model that merely borrows a class loses its own rules:

    SmolLM2, "a\\n\\n1"      tokenizer.json: a, \\n\\n, 1      GPT2Tokenizer, with no rule for digits: a, \\n, \\n, 1

So the file's rules are put back, except where transformers departs from them on purpose (`_is_deliberate`).
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

# The entries of a tokenizer.json that are named in `_STEPS`, and its "model" without the vocabulary.
TextRules = dict[str, Any]

_STEPS = ("normalizer", "pre_tokenizer", "decoder")
_BPE_SETTINGS = (
    "unk_token",
    "continuing_subword_prefix",
    "end_of_word_suffix",
    "fuse_unk",
    "byte_fallback",
    "ignore_merges",
)
_NORMALISER_OPTIONS = ("do_lower_case", "strip_accents", "tokenize_chinese_chars")
_VOCABULARY = re.compile(rb'"vocab"\s*:')
_PROBE = "He's  12345 ½,\n\n1.\t 2 HTMLParser's DON'T a/b...\r\n  cafe\u0301 ﬁ 你好。 नमस्ते (x)\n"
_VERSIONS = "_nemo_sft_text_rules"


class _Versions(NamedTuple):
    """Kept on a tokenizer whose rules were put back, since an earlier checkpoint may need the rebuilt ones."""

    own: TextRules
    rebuilt: TextRules


def restore_rules(tokenizer: Any, **hub_settings: Any) -> None:
    """Give a tokenizer that transformers has just loaded the rules of its file."""
    if (loss := _lost_rules(tokenizer, hub_settings)) is not None:
        _restore(tokenizer, *loss)


def restore_callers_rules(tokenizer: Any, *, unless: Callable[[], bool] = bool) -> bool:
    """As `restore_rules`, unless the caller has changed the rules or the vocabulary. True if the rules are put back."""
    if has_two_versions(tokenizer):
        return rules_of(tokenizer) == getattr(tokenizer, _VERSIONS).rebuilt and (
            not unless() and use_version(tokenizer, rebuilt=False)
        )
    if (loss := _lost_rules(tokenizer, None)) is None or unless():
        return False
    try:
        plain = type(tokenizer).from_pretrained(loss[1].parent)
    except Exception:  # The loaders' errors have no common base.
        return False
    if (rules_of(plain), plain.vocab_size) != (rules_of(tokenizer), tokenizer.vocab_size):
        return False
    _restore(tokenizer, *loss)
    return True


def has_two_versions(tokenizer: Any) -> bool:
    return isinstance(getattr(tokenizer, _VERSIONS, None), _Versions)


def use_version(tokenizer: Any, *, rebuilt: bool) -> bool:
    """Switch a restored tokenizer between its own rules and the rebuilt ones. True if they changed."""
    versions: _Versions = getattr(tokenizer, _VERSIONS)
    old, new = versions if rebuilt else versions[::-1]
    if rules_of(tokenizer) != old or old["model"]["type"] != new["model"]["type"]:
        return False
    _set_rules(tokenizer.backend_tokenizer, new)
    return True


def departs_from_own_rules(rules: TextRules, name: str) -> bool:
    """Whether these rules split some text otherwise than those of the model of this name, and by accident."""
    if (file := _find_file(name, None)) is None or (own := _read_rules(file)) is None:
        return False
    return _pieces(rules) != _pieces(own) and not _is_deliberate(own, rules, _configuration_beside(file))


def rules_of(tokenizer: Any) -> TextRules | None:
    """The rules of a Hugging Face tokenizer. None for any other, and if a step is written in Python."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if not isinstance(backend, tokenizers.Tokenizer):
        return None
    try:
        return _rules_of_backend(backend)
    except Exception:  # The library raises nothing narrower.
        return None


def rules_in(definition: bytes) -> TextRules:
    """The rules in the text of a tokenizer.json, with every default spelt out."""
    stored = None
    # The vocabulary is nearly all of the file, and comes last in one that the library wrote.
    if found := _VOCABULARY.search(definition):
        with suppress(ValueError):
            stored = json.loads(definition[: found.end()] + b"null}}")
    if stored is None or not {*_STEPS, "model"} <= stored.keys() or "type" not in stored["model"]:
        return _rules_of_backend(tokenizers.Tokenizer.from_buffer(definition))
    rules = _rules_of_backend(_without_vocabulary(stored))
    return rules if stored["model"]["type"] == "BPE" else rules | {"model": {"type": stored["model"]["type"]}}


def same_ids(one: TextRules, other: TextRules) -> bool:
    """Whether the rules differ at most in decoding, in offsets and in spelling."""
    return _deciding_ids(one) == _deciding_ids(other)


def _deciding_ids(rules: TextRules) -> list[object]:
    steps = [{key: value for key, value in step.items() if key != "trim_offsets"} for step in _steps(rules)]
    settings = {name: value for name, value in rules["model"].items() if value}
    if settings.get("byte_fallback") or _is_byte_level(rules):  # No text is unknown.
        settings = {name: value for name, value in settings.items() if "unk" not in name}
    return [steps, settings]


def _lost_rules(tokenizer: Any, hub_settings: Mapping[str, Any] | None) -> tuple[TextRules, Path] | None:
    """The file's rules and the file, if transformers has replaced those rules by accident."""
    # A class from elsewhere is the model's own code. `fix_mistral_regex` corrects a pattern that was published wrong.
    if not type(tokenizer).__module__.startswith("transformers.") or getattr(tokenizer, "fix_mistral_regex", False):
        return None
    if (loaded := rules_of(tokenizer)) is None or (file := _file_of(tokenizer, hub_settings)) is None:
        return None
    own = _read_rules(file)
    if own is None or same_ids(own, loaded) or _is_deliberate(own, loaded, _configuration_beside(file)):
        return None
    return own, file


def _is_deliberate(own: TextRules, loaded: TextRules, configuration: Mapping[str, Any]) -> bool:
    """Whether transformers corrects the file, or obeys a setting of tokenizer_config.json that overrules it."""
    if own["model"]["type"] != loaded["model"]["type"] or _is_byte_level(own) != _is_byte_level(loaded):
        return False
    before, after = _leading_space(own), _leading_space(loaded)
    # Early conversions from SentencePiece put a space after each special token too, which `legacy=True` keeps.
    if (before, after) == ("always", "first") and not configuration.get("legacy"):
        return True
    if before != after and configuration.get("add_prefix_space") == (after != "never"):
        return True
    return own["normalizer"] != loaded["normalizer"] and any(
        configuration.get(name) is not None for name in _NORMALISER_OPTIONS
    )


def _leading_space(rules: TextRules) -> str:
    """Which pieces of text between special tokens get a space in front: "always", the "first", or "never"."""
    for step in _steps(rules):
        if step["type"] == "Prepend" or step.get("add_prefix_space"):
            return "always"
        if step["type"] == "Metaspace":
            return step["prepend_scheme"]
    return "never"


def _is_byte_level(rules: TextRules) -> bool:
    return any(step["type"] == "ByteLevel" for step in _steps(rules))


def _steps(rules: TextRules) -> Iterator[dict[str, Any]]:
    """The steps that text goes through before the model, with sequences flattened."""
    waiting = [rules["pre_tokenizer"], rules["normalizer"]]
    while waiting:
        if (step := waiting.pop()) and step["type"] == "Sequence":
            waiting += reversed(step.get("normalizers") or step.get("pretokenizers") or [])
        elif step:
            yield step


def _pieces(rules: TextRules) -> list[str]:
    backend = _without_vocabulary(rules)
    text = backend.normalizer.normalize_str(_PROBE) if backend.normalizer else _PROBE
    return [piece for piece, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]


def _restore(tokenizer: Any, own: TextRules, file: Path) -> None:
    backend = tokenizer.backend_tokenizer
    rebuilt = _rules_of_backend(backend)
    if own["model"]["type"] != rebuilt["model"]["type"]:
        backend.model = tokenizers.Tokenizer.from_file(str(file)).model
    _set_rules(backend, own)
    setattr(tokenizer, _VERSIONS, _Versions(own, rebuilt))


def _set_rules(backend: tokenizers.Tokenizer, rules: TextRules) -> None:
    source = _without_vocabulary(rules)
    for step in _STEPS:
        setattr(backend, step, getattr(source, step))
    for name in rules["model"].keys() - {"type"}:
        setattr(backend.model, name, rules["model"][name])
    backend.add_tokens([])  # Added tokens are looked for in their normalised form, which this renews.


def _rules_of_backend(backend: tokenizers.Tokenizer) -> TextRules:
    hollow = tokenizers.Tokenizer(tokenizers.models.BPE())
    for step in _STEPS:
        setattr(hollow, step, getattr(backend, step))
    stored = json.loads(hollow.to_str())
    kind = type(backend.model).__name__
    settings = {name: getattr(backend.model, name) for name in _BPE_SETTINGS if kind == "BPE"}
    return {step: stored[step] for step in _STEPS} | {"model": {"type": kind, **settings}}


def _without_vocabulary(rules: TextRules) -> tokenizers.Tokenizer:
    settings = rules["model"] if rules["model"]["type"] == "BPE" else {}
    model = {**settings, "type": "BPE", "vocab": {}, "merges": []}
    return tokenizers.Tokenizer.from_str(json.dumps({step: rules[step] for step in _STEPS} | {"model": model}))


def _file_of(tokenizer: Any, hub_settings: Mapping[str, Any] | None) -> Path | None:
    # Only the path of a vocabulary file shows from which revision and subfolder a caller's tokenizer was loaded.
    vocabulary = tokenizer.init_kwargs.get("vocab_file")
    if isinstance(vocabulary, str) and (beside := Path(vocabulary).with_name("tokenizer.json")).is_file():
        return beside
    return _find_file(tokenizer.name_or_path, hub_settings)


def _find_file(name: str, hub_settings: Mapping[str, Any] | None) -> Path | None:
    """The tokenizer.json of a folder or hub name. Without `hub_settings`, only this machine is searched."""
    from transformers.utils import cached_file

    settings = {"local_files_only": True} if hub_settings is None else hub_settings
    with suppress(OSError, ValueError):
        if name and (path := cached_file(name, "tokenizer.json", **settings)):
            return Path(path)
    return None


def _read_rules(file: Path) -> TextRules | None:
    try:
        return rules_in(file.read_bytes())
    except Exception:  # The library raises nothing narrower. A file that it cannot read serves nobody.
        return None


def _configuration_beside(file: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return json.loads(file.with_name("tokenizer_config.json").read_bytes())
    return {}
