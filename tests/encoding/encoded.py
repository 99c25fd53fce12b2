"""Conversations put through the encoder alone, which is far quicker than making a dataset of each."""

from datetime import datetime
from functools import cache
from itertools import groupby

from nemo_sft.core.options import Options
from nemo_sft.encoding.encoder import Encoder
from nemo_sft.encoding.fitting import Fitter
from nemo_sft.tokenization.loading import adapt
from tests import resources


@cache
def snapshot(name):
    return adapt(resources.tokenizer(name))


def encoder_of(tokenizer, template=None, **options):
    """`tokenizer` may be the name of a stock one."""
    tokenizer = snapshot(tokenizer) if isinstance(tokenizer, str) else adapt(tokenizer)
    source = template or tokenizer.vocabulary.chat_template
    return Encoder(tokenizer, {"default": source} if source else {}, Options(**options), datetime.now())


def fitted(encoder, conversation):
    return [Fitter(encoder).fit(encoder.weigh(each)) for each in encoder.tokenize(encoder.draft(conversation))]


def trained_runs(example):
    """(the ids before it, its own ids) for each trained stretch."""
    ids, trained = example.ids.tolist(), [False, *example.trained.tolist(), False]
    edges = [at for at in range(len(trained) - 1) if trained[at] != trained[at + 1]]
    return [(ids[:start], ids[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True)]


def shown(tokenizer, example):
    """The text, with each trained stretch in «»."""
    runs = groupby(zip(example.ids.tolist(), example.trained, strict=True), lambda pair: pair[1])
    decode = (snapshot(tokenizer) if isinstance(tokenizer, str) else tokenizer).decode
    return "".join(("«{}»" if trained else "{}").format(decode([id_ for id_, _ in run])) for trained, run in runs)
