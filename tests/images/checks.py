"""What the tests of images share: writing rows and files, and comparing a batch with the processor's own."""

import io
import json

import torch

from nemo_sft import PaddingCollator, make_sft_dataset
from tests.images.families import processors_own


def encoded(image, kind="PNG", **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def vqa(image, question="What is it?", answer="A cat."):
    return {"image": image, "question": question, "answer": answer}


def batch_of(source, processor, *arguments, **options):
    return PaddingCollator(processor)(list(make_sft_dataset(source, processor, *arguments, **options)))


def assert_same(batch, expected):
    """Every tensor is the processor's, and there is no other but the labels."""
    assert batch.keys() - {"labels"} == set(expected.keys())
    for key, tensor in expected.items():
        assert batch[key].dtype == tensor.dtype, key
        assert torch.equal(batch[key], tensor), key


def assert_gives(source, processor, chats, **options):
    assert_same(batch_of(source, processor, **options), processors_own(processor, chats))


def trained_text(row, processor):
    return processor.tokenizer.decode([int(label) for label in row["labels"] if label != -100])
