"""The cache and the images that rows name, whose content is no part of the source's fingerprint.

Beside each shard, an entry records the stamp of every file and URL that its rows named. Once one differs, the entry is
left as it is, for any job that is using it, and the examples are built in a successor whose key has the new stamps.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from nemo_sft.core.examples import Examples, ImageFile
from nemo_sft.images.files import COPY_SUFFIX, Stamp, stamp_of, stamps_of
from nemo_sft.pipeline.pipeline import Pipeline
from nemo_sft.sources.sources import Source
from nemo_sft.store.cache import Entry, cache_key

_STAMPS = ".stamps"


def image_settings(source: Source, pipeline: Pipeline) -> str:
    """What a cache key covers for a processor, beside the pipeline's fingerprint."""
    if not (pipeline.tokenizer.images and pipeline.opener):
        return ""
    return pipeline.tokenizer.images.fingerprint + ascii(list(map(pipeline.opener.folder_of, source.names)))


def current_entry(root: Path, key: str, pipeline: Pipeline) -> Entry:
    """The entry with this key, or the first of its successors whose images are unchanged."""
    entry = Entry.at(root, key)
    now: dict[str, Stamp] = {}
    while pipeline.opener:
        records = (entry.read_record(path.stem) for path in sorted(entry.path.glob(f"*{_STAMPS}.record")))
        then = {each for record in records for each in (record or {}).items()}
        now |= stamps_of({location for location, _ in then} - now.keys())
        if not (changed := sorted((location, now[location]) for location, stamp in then if now[location] != stamp)):
            break
        entry = Entry.at(root, cache_key(entry.key, ascii(changed)))
    return entry


def store_images(examples: Examples, stamps: Mapping[str, Stamp], entry: Entry, shard: str) -> Examples:
    """Record a shard's stamps. Return its examples with a path for each image, copying any that has no file."""
    copies: dict[str, Stamp] = {}

    def with_path(file: ImageFile) -> ImageFile:
        if file.content is None:
            return file
        if (path := str(entry.path / (name := file.digest + COPY_SUFFIX))) not in copies:
            if not stamp_of(path):
                with entry.publishing(name) as copy:
                    copy.write(file.content)
            copies[path] = stamp_of(path)
        return file._replace(path=path, content=None)

    if examples.images:
        images = [[image._replace(file=with_path(image.file)) for image in own] for own in examples.images]
        examples = replace(examples, images=images)
    if stamps or copies:
        entry.write_record(shard + _STAMPS, {**stamps, **copies})
    return examples
