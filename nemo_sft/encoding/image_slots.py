"""A draft's images among its tokens.

The chat template has written one token for each image. That is tokenised with any text that the processor puts around
it, and only then replaced by the image's slots, of which there may be thousands.
"""

from collections.abc import Sequence

import numpy as np

from nemo_sft.core.conversation import Conversation
from nemo_sft.core.errors import RowError, amount
from nemo_sft.core.examples import PlacedImage
from nemo_sft.images.marks import numbers_in
from nemo_sft.images.processor import ImageProcessor, spliced
from nemo_sft.tokenization.interface import MarkedText, TokenRange, any_of, touches


class ImageSlots:
    def __init__(
        self, processor: ImageProcessor, conversation: Conversation, texts: Sequence[MarkedText], is_chat: bool
    ) -> None:
        self._processor = processor
        self._files = conversation.images and [conversation.images[at] for at in numbers_in(conversation.messages)]
        # What is to be tokenised.
        self.texts = texts if is_chat else list(map(self._spelt_out, texts))
        if self._files:
            self._expansions = processor.expansions(self._files)
            self.texts = self._widened(texts)

    def _spelt_out(self, text: MarkedText) -> MarkedText:
        """Without a template there is no image, so an image's token is one that was typed."""
        if text.literal or not (typed := [token for token in self._processor.tokens if token in text.text]):
            return text
        return text._replace(literal=[match.span() for match in any_of(typed).finditer(text.text)])

    def _widened(self, texts: Sequence[MarkedText]) -> list[MarkedText]:
        token = self._processor.token
        found = [[match.span() for match in any_of([token]).finditer(text.text)] for text in texts]
        places = [[at for at in own if not touches(text.literal, *at)] for text, own in zip(texts, found, strict=True)]
        self._require_all(sum(map(len, places)))
        widened, written = [], iter([before + token + after for before, _, after in self._expansions])
        for text, own in zip(texts, places, strict=True):
            edits = [(start, end, next(written)) for start, end in own]
            literal = text._replace(spans=text.literal).replace(edits).spans
            widened.append(text.replace(edits)._replace(literal=literal))
        return widened

    def filled(
        self, ids: np.ndarray, ranges: Sequence[TokenRange]
    ) -> tuple[np.ndarray, Sequence[TokenRange], Sequence[PlacedImage]]:
        """The tokens of `texts` with each image's slots, the ranges among those, and the images."""
        if not self._files:
            return ids, ranges, ()
        token, slots = self._processor.tokens[self._processor.token], [each.slots for each in self._expansions]
        (places,) = (ids == token).nonzero()
        self._require_all(len(places))
        ids, starts = spliced(ids, token, slots)
        growth = np.cumsum([0, *(len(own) - 1 for own in slots)])
        edges = np.array([each[:2] for each in ranges], np.int64).reshape(-1, 2)
        moved = zip((edges + growth[places.searchsorted(edges)]).tolist(), ranges, strict=True)
        placed = zip(starts.tolist(), slots, self._files, strict=True)
        return (
            ids,
            [(first, last, straddles) for (first, last), (_, _, straddles) in moved],
            [PlacedImage(start, start + len(own), file) for start, own, file in placed],
        )

    def _require_all(self, written: int) -> None:
        if written != len(self._files):
            raise RowError(
                f"it has {amount(len(self._files), 'image')}, but the chat template writes "
                f"{self._processor.token} {amount(written, 'time')}. Some templates show only a user's "
                "images: move them to a request, or pass a chat_template that writes each image part.",
                "omitted_by_template",
            )
