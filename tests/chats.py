"""Building conversations, and reading rows back as text."""

from itertools import groupby

from nemo_sft import make_sft_dataset

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "stock",
            "description": "Counts an item.",
            "parameters": {
                "type": "object",
                "properties": {"item": {"type": "string", "description": "Which item."}},
                "required": ["item"],
            },
        },
    }
]


def system(content, **fields):
    return {"role": "system", "content": content, **fields}


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def tool(content, **fields):
    return {"role": "tool", "content": content, **fields}


def call(arguments, name="stock", **fields):
    return {"type": "function", **fields, "function": {"name": name, "arguments": arguments}}


def chat(tokenizer, *messages, tools=None, **options):
    """The token-aligned dataset of one conversation."""
    row = {"messages": list(messages), **({"tools": tools} if tools else {})}
    return make_sft_dataset([row], tokenizer, shift_labels=False, **options)


def runs(row):
    """(trained, ids) for each stretch of a token-aligned row."""
    pairs = zip(row["input_ids"], row["labels"], strict=True)
    return [(trained, [id_ for id_, _ in run]) for trained, run in groupby(pairs, lambda pair: pair[1] != -100)]


def trained_texts(tokenizer, row):
    return [tokenizer.decode(ids) for trained, ids in runs(row) if trained]


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def template_ids(tokenizer, messages, **arguments):
    return tokenizer.apply_chat_template(list(messages), return_dict=False, **arguments)


def row_of(tokenizer, *pieces):
    """The exact row for pieces that are in turn ignored and trained, each tokenised alone unless given as ids."""
    input_ids, labels = [], []
    for index, piece in enumerate(pieces):
        ids = ids_of(tokenizer, piece) if isinstance(piece, str) else piece
        input_ids += ids
        labels += ids if index % 2 else [-100] * len(ids)
    return input_ids, labels


def ids_and_labels(row):
    return row["input_ids"], row["labels"]
