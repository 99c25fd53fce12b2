"""Making a chat model of a base model: a borrowed template, the tokens that it writes, and where to stop."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple

from tokenizers import AddedToken
from torch import nn

from nemo_sft.core.errors import OptionError, RowError
from nemo_sft.core.options import Options
from nemo_sft.encoding.control_tokens import control_tokens
from nemo_sft.modeling.models import embedding_count, is_sharded, load_model, mark_new_tokens
from nemo_sft.pipeline.pipeline import Pipeline
from nemo_sft.serving.embeddings import make_room_for
from nemo_sft.serving.stops import id_list, stops_of
from nemo_sft.templates.rendering import ChatTemplate, Templates, choose_templates, variables_of
from nemo_sft.tokenization.loading import declared, layers_of, load_tokenizer, loading
from nemo_sft.tokenization.text_rules import restore_callers_rules

# With no tokenizer to say which are tokens: any tag around a plain exchange, and those with bars wherever they stand.
_TAG = re.compile(r"(?<!<)<[^<>\s]+>|\[/?[A-Z_]+\]")
_BARRED_TAG = re.compile(r"<[|\uff5c][^<>\s'\"{}]+[|\uff5c]>")


class ChatModel(NamedTuple):
    model: nn.Module
    tokenizer: Any
    # The template's tokens, whose embeddings must be trained.
    token_ids: list[int]


def make_chat_model(
    model: nn.Module | str | os.PathLike, tokenizer: Any, template: Any, *, tokens: Sequence[str] = ()
) -> ChatModel:
    """Give a base model a chat template, the tokens that it needs, and its stop tokens. Both are changed in place.

    It adds the chat model's tokens that the template writes. For a template given as a file or text, it adds the tags
    around a plain exchange, and each `<|tag|>`. A template that writes `bos_token` or `eos_token` gets the base
    model's own. The embeddings grow only if the tokens do not fit. A new or untrained row starts as the mean of the
    tokens that spell it. Call this before adding adapters or sharding.

    >>> base, lender = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
    >>> model, tokenizer, token_ids = make_chat_model(base, base, lender)
    >>> tokenizer.eos_token
    '<|im_end|>'

    Args:
        model: A causal model with no adapters yet, or the name or folder to load one from, in float32.
        tokenizer: Its Hugging Face tokenizer, or the name or folder to load that from.
        template: The name, folder or tokenizer of a chat model to borrow from; or a template, as a file or as text.
        tokens: More special tokens to add.

    Returns:
        The model, the tokenizer, and the ids of the template's tokens. The trainers' adapters train those too.
        In any other loop, pass the ids to the `LoraConfig` as `trainable_token_indices`.
    """
    tokenizer = load_tokenizer(tokenizer)
    inner = layers_of(tokenizer)[-1]
    if not hasattr(inner, "added_tokens_decoder"):
        raise OptionError(f"make_chat_model needs a Hugging Face tokenizer, not a {type(tokenizer).__name__}.")
    if isinstance(tokens, str) or not all(isinstance(text, str) and text.strip() for text in tokens):
        raise OptionError(f"tokens must be a list of texts, not {tokens!r}.")
    templates, lender = _borrow(template)
    network = _base_model(model)

    # A model keeps the BOS and EOS that it was pre-trained with, where the template asks for them by role.
    variables = {name for text in templates.values() for name in variables_of(text)}
    roles = {} if lender is None else lender.special_tokens_map
    roles = {role: roles[role] for role in variables & roles.keys() - inner.special_tokens_map.keys()}
    roles = {role: text for role, text in roles.items() if isinstance(text, str)}
    wanted = _tokens_of(templates, {**roles, **inner.special_tokens_map}, lender)
    wanted |= {text: _token(text) for text in (*roles.values(), *tokens)}

    # On a copy first, so that a refusal leaves the caller's as they were.
    trial = copy.deepcopy(inner)
    _equip(trial, templates, wanted, roles)
    endings = Pipeline(trial, Options()).stop_texts
    if not endings:
        raise OptionError(
            "This chat template ends a reply with no token, so a model trained on it could not stop. Make it write "
            "{{ eos_token }} after each reply, or borrow another."
        )
    wanted |= {text: _token(text) for text in endings if text not in wanted}

    restore_callers_rules(inner)
    # Split after the first character, which spells out even a token that the tokenizer has.
    spellings = {text: _ids(inner, text[:1]) + _ids(inner, text[1:]) for text in wanted}
    known = len(inner)
    _equip(inner, templates, wanted, roles)
    tokenizer.chat_template = inner.chat_template
    ids = {text: inner.convert_tokens_to_ids(text) for text in wanted}
    stops = [ids[text] for text in endings]
    make_room_for(network, inner, {ids[text]: spellings[text] for text in wanted}, known)
    if inner.pad_token is None:
        inner.pad_token = inner.eos_token
    if "eos_token" not in variables or inner.eos_token is None:  # Otherwise a new EOS would change the render.
        inner.eos_token = endings[0]
    _set_stops(network, inner, stops)
    mark_new_tokens(network, list(ids.values()))
    return ChatModel(network, tokenizer, sorted(ids.values()))


def _base_model(model: Any) -> Any:
    if isinstance(model, str | os.PathLike):
        with loading("model", path := os.path.expanduser(model)):
            model = load_model(path)
    if not hasattr(model, "resize_token_embeddings") or embedding_count(model) is None:
        raise OptionError(f"make_chat_model needs a transformers model, not a {type(model).__name__}.")
    if hasattr(model, "peft_config") or is_sharded(model):
        raise OptionError(
            "make_chat_model needs the plain base model. Call it before adding adapters or sharding; for ZeRO-3, "
            "before making the TrainingArguments."
        )
    return model


def _borrow(template: Any) -> tuple[Templates, Any]:
    """The templates by name, and the tokenizer that they come from, if any."""
    if isinstance(template, str | os.PathLike):
        text = os.fspath(template)
        if "{{" in text or "{%" in text:
            return choose_templates(None, text), None
        if os.path.isfile(path := os.path.expanduser(text)) or text.endswith((".jinja", ".j2")):
            return choose_templates(None, path), None
    lender = load_tokenizer(template)
    templates = choose_templates(declared(lender, "chat_template"), None)
    if "default" not in templates:
        name = getattr(lender, "name_or_path", None) or template
        raise OptionError(f"{name!r:.80} has no chat template to borrow. Name a chat model, or a template's file.")
    return templates, layers_of(lender)[-1]


def _tokens_of(templates: Templates, variables: Mapping[str, Any], lender: Any) -> dict[str, AddedToken]:
    """The control tokens that the templates write. A chat model may reserve hundreds more."""
    jinja, renders = "\n".join(templates.values()), ""
    for template in templates.values():
        for roles in (("user", "assistant", "user"), ("system", "user", "assistant")):
            with suppress(RowError):
                chat = [{"role": role, "content": "0"} for role in roles]
                renders += ChatTemplate(template, variables, datetime.now()).render(chat, prompt=True)
    if lender is not None:
        added = {token.content: token for token in lender.added_tokens_decoder.values()}
        written = jinja + renders
        return {text: copy.copy(added[text]) for text in control_tokens(added, [written]) if text in written}
    tags = dict.fromkeys([*_TAG.findall(renders), *_BARRED_TAG.findall(jinja)])
    # Decoding drops special tokens, but a server must see where a part of a reply opens and closes.
    enclosing = {each for tag in tags if tag.startswith("</") for each in (tag, tag.replace("/", "", 1))}
    return {tag: _token(tag, special=tag not in enclosing or tag in variables.values()) for tag in tags}


def _token(text: str, *, special: bool = True) -> AddedToken:
    return AddedToken(text, special=special, normalized=False)


def _ids(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False)


def _equip(tokenizer: Any, templates: Templates, tokens: Mapping[str, AddedToken], roles: Mapping[str, str]) -> None:
    held = {token.content for token in tokenizer.added_tokens_decoder.values()}
    for text, token in tokens.items():
        if text not in held:
            tokenizer.add_tokens([token], special_tokens=token.special)
    for role, text in roles.items():
        setattr(tokenizer, role, text)
    tokenizer.chat_template = templates["default"] if len(templates) == 1 else dict(templates)


def _set_stops(model: Any, tokenizer: Any, stops: list[int]) -> None:
    """Set the model's stop ids. The old EOS stays, since a model that has seen few chats still ends replies with it."""
    config = model.config.get_text_config()
    config.eos_token_id = tokenizer.eos_token_id
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = tokenizer.pad_token_id
    if (generation := getattr(model, "generation_config", None)) is not None:
        every = [*stops, *id_list(tokenizer.eos_token_id), *(stops_of(model) or ())]
        generation.eos_token_id = list(dict.fromkeys(every))
        if generation.pad_token_id is None:
            generation.pad_token_id = tokenizer.pad_token_id
