"""A saved folder's tokenizer files, written so that every reader gives the trained ids and stops on the trained token.

- transformers 5 splits text by the class that tokenizer_config.json names; 4 and `tokenizers` go by tokenizer.json.
- llama.cpp's converter reads tokenizer.model, or else chooses built-in rules by the ids that transformers gives a test
  text. It takes one stop token, `eos_token`, and none from generation_config.json.
- Ollama's converter takes the template only from tokenizer_config.json, where llama.cpp's looks first.
"""

import copy
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import orjson

from nemo_sft.core.errors import RowError
from nemo_sft.pipeline.serving_needs import ServingNeeds
from nemo_sft.templates.rendering import ChatTemplate, choose_templates, variables_of
from nemo_sft.tokenization.interface import FramingVocabulary
from nemo_sft.tokenization.loading import adapt, declared, layers_of
from nemo_sft.tokenization.text_rules import TextRules, rules_of, same_ids

# Every release of transformers knows this class, and loads its tokenizer.json as it is.
_PLAIN_CLASS = "PreTrainedTokenizerFast"
_STANDARD_ROLES = {f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}
_STANDARD_ROLES |= {"additional_special_tokens"}
_CLASS_DEFAULTS = ("model_input_names", "padding_side", "truncation_side")
# transformers records these when it loads a tokenizer.json that has truncation or padding on.
_OF_A_CALL = ("max_length", "stride", "truncation_strategy", "pad_to_multiple_of", "pad_token_type_id")


def own_templates(tokenizer: Any) -> Mapping[str, str]:
    return choose_templates(declared(tokenizer, "chat_template"), None)


def write_tokenizer(folder: Path, tokenizer: Any, templates: Mapping[str, str], needs: Sequence[ServingNeeds]) -> None:
    """Save a tokenizer or processor with the trained templates. The object itself is not changed."""
    inner = layers_of(tokenizer)[-1]
    if eos := _trained_eos(inner, needs):
        templates = {name: _with_eos(text, inner.eos_token) for name, text in templates.items()}
    if eos or (templates and templates != own_templates(tokenizer)):
        tokenizer = copy.deepcopy(tokenizer)
        inner = layers_of(tokenizer)[-1]
        inner.eos_token = eos or inner.eos_token
        for layer in layers_of(tokenizer):
            layer.chat_template = templates["default"] if set(templates) == {"default"} else dict(templates)
        # Trainer has saved the tokenizer's own, of which one named "tool_use" would be chosen over the default.
        shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    tokenizer.save_pretrained(folder)
    if not (folder / "tokenizer_config.json").exists():  # Mistral's own format is one file.
        return
    with _edited(folder / "tokenizer_config.json") as settings:
        if saved := own_templates(tokenizer):
            listed = [{"name": name, "template": text} for name, text in saved.items()]
            settings["chat_template"] = saved["default"] if set(saved) == {"default"} else listed
        if (rules := rules_of(inner)) is not None:
            _write_rules(folder, inner, rules, next((each.text_rules for each in needs if each.text_rules), rules))
            if type(inner).__module__.startswith("transformers."):  # Any other class is the model's own code.
                _for_every_reader(settings, inner)
                settings |= _added_to_prompts(tokenizer, templates.get("default"))
    _copy_sentencepiece(folder, inner)


def _trained_eos(tokenizer: Any, needs: Sequence[ServingNeeds]) -> str | None:
    """The token that ends a plain reply, if it is not EOS yet. llama.cpp's converter takes no other stop token."""
    stops = next((each.stop_ids for each in needs if each.templates), {})
    text, id_ = next(iter(stops.items()), ("", None))
    # An ordinary token would become special as EOS, and text that spells it would get other ids.
    is_added = id_ in getattr(tokenizer, "added_tokens_decoder", ()) and tokenizer.convert_ids_to_tokens(id_) == text
    return text if is_added and id_ != tokenizer.eos_token_id else None


def _with_eos(template: str, eos: str | None) -> str:
    """A template that goes on writing this text as `eos_token`."""
    return f"{{%- set eos_token = {eos or ''!r} %}}\n{template}" if "eos_token" in variables_of(template) else template


def _write_rules(folder: Path, tokenizer: Any, rules: TextRules, trained: TextRules) -> None:
    """A dataset may have been prepared with another version of the rules than the trainer's tokenizer has."""
    backend = tokenizer.backend_tokenizer
    differ = rules["model"]["type"] == trained["model"]["type"] and not same_ids(rules, trained)
    if differ or backend.truncation or backend.padding:
        with _edited(folder / "tokenizer.json") as definition:
            definition |= {"truncation": None, "padding": None}
            if differ:
                definition |= trained | {"model": definition["model"] | trained["model"]}


def _for_every_reader(settings: dict[str, Any], tokenizer: Any) -> None:
    settings["tokenizer_class"] = _PLAIN_CLASS
    for name in _OF_A_CALL:
        settings.pop(name, None)
    settings |= {name: getattr(tokenizer, name) for name in _CLASS_DEFAULTS}
    # transformers 4 would apply its default to the rules in the file.
    if (splitter := getattr(tokenizer.backend_tokenizer.pre_tokenizer, "add_prefix_space", None)) is not None:
        settings["add_prefix_space"] = splitter
    # transformers 5 leaves these out. Beside a tokenizer.model, converters find added tokens nowhere else.
    settings["added_tokens_decoder"] = {
        str(id_): token.__getstate__() for id_, token in sorted(tokenizer.added_tokens_decoder.items())
    }
    # transformers 5 writes a list here, on which 4 fails. Both read a list under the earlier name, and a dict here.
    if isinstance(extra := settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = extra
        del settings["extra_special_tokens"]
    roles = tokenizer.special_tokens_map.items()
    if own_roles := {role: text for role, text in roles if role not in _STANDARD_ROLES}:
        settings["extra_special_tokens"] = own_roles


def _added_to_prompts(tokenizer: Any, template: str | None) -> dict[str, bool]:
    """What llama.cpp and Ollama put around a prompt. Told nothing, they may add a BOS that no trained chat had.

    The plain class of transformers goes by tokenizer.json instead.
    """
    inner = layers_of(tokenizer)[-1]
    marked = inner.backend_tokenizer.encode("a")
    added = zip(marked.ids, marked.special_tokens_mask, marked.attention_mask, strict=True)
    adds_bos = (inner.bos_token_id, 1, 1) == next((each for each in added if each[-1]), None)
    if adds_bos and template and (inner is tokenizer or not isinstance(adapt(tokenizer).vocabulary, FramingVocabulary)):
        with suppress(RowError):
            chat = ChatTemplate(template, inner.special_tokens_map, datetime.now())
            adds_bos = chat.render([{"role": "user", "content": "0"}], prompt=True).startswith(inner.bos_token)
    return {"add_bos_token": adds_bos, "add_eos_token": False}


def _copy_sentencepiece(folder: Path, tokenizer: Any) -> None:
    """transformers 5 does not save this file, and without its scores llama.cpp merges characters in another order."""
    source, target = Path(getattr(tokenizer, "vocab_file", None) or ""), folder / "tokenizer.model"
    if source.name == target.name and source.is_file() and source.resolve() != target.resolve():
        shutil.copyfile(source, target)


@contextmanager
def _edited(path: Path) -> Iterator[dict[str, Any]]:
    # orjson is several times as quick on a vocabulary, but cannot hold the `model_max_length` that means no limit.
    is_large = path.name == "tokenizer.json"
    content = (orjson if is_large else json).loads(path.read_bytes())
    yield content
    text = orjson.dumps(content) if is_large else json.dumps(content, indent=2, ensure_ascii=False).encode()
    path.write_bytes(text + b"\n")
