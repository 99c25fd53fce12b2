"""Supervised fine-tuning: a row gives the examples that train its replies."""

from collections.abc import Sequence
from functools import cached_property

from nemo_sft.core.conversation import Conversation
from nemo_sft.core.errors import RowError
from nemo_sft.core.examples import Example, PlacedImage
from nemo_sft.encoding.drafts import Authored
from nemo_sft.encoding.encoder import Candidate
from nemo_sft.encoding.fitting import Fitted, Fitter
from nemo_sft.encoding.tasks.base import TOKEN_IDS, Drafted, Reading, Row, Task
from nemo_sft.encoding.token_rows import TOKEN_KEYS, in_vocabulary, read_examples
from nemo_sft.formats import read_conversation, read_passage, row_weight
from nemo_sft.formats.detection import KNOWN_COLUMNS
from nemo_sft.formats.values import fold_name
from nemo_sft.images.stored import IMAGES_KEY, from_cell

# Tokenising with `map` leaves the text beside its ids.
_BESIDE_TOKEN_IDS = {*map(fold_name, TOKEN_KEYS), *KNOWN_COLUMNS, "seq_lens_padded", "token_type_ids"} - {"label"}
# A row with its conversation; or `Drafted`, if nothing is left to write, as for a row of token ids.
ReadRow = tuple[Row, Conversation] | Drafted


class SFTTask(Task):
    stored_name = "read_conversation"
    reads_labels = True

    @cached_property
    def _fitter(self) -> Fitter:
        return Fitter(self.encoder)

    def read(self, row: Row) -> ReadRow:
        return self.read_text(row) if row.get("input_ids") is None else self._from_tokens(row)

    def read_text(self, row: Row) -> ReadRow:
        return row, read_conversation(row, self.options)

    def draft(self, read: ReadRow, *, with_uncut: bool) -> Drafted:
        if isinstance(read, Drafted):
            return read
        row, conversation = read
        if conversation.images:
            conversation.images = self.encoder.opened(conversation.images)
        drafts = self.encoder.draft(conversation, with_uncut=with_uncut)
        return Drafted([Reading(row, conversation, drafts[0].chat)], drafts)

    def _from_tokens(self, row: Row) -> Drafted:
        weight, taken = row_weight(row, self.options)
        examples, doubtful = read_examples(row, self.options, shifted=self.shifted_labels)
        notes = ["ambiguous_labels"] if doubtful and not self.options.mask_alignment else []
        known = in_vocabulary(examples, self.encoder.tokenizer.vocabulary)
        if images := from_cell(row.get(IMAGES_KEY)):
            known = [self._with_images(known, images)]
        reading = Reading.of_columns(row, TOKEN_IDS, _BESIDE_TOKEN_IDS | taken if taken else _BESIDE_TOKEN_IDS)
        return Drafted([reading], candidates=[Candidate(example, notes, None, weight) for example in known])

    def _with_images(self, examples: Sequence[Example], images: Sequence[PlacedImage]) -> Example:
        """A prepared row, if its images are still those that its slots were made for."""
        example, now = examples[0], self.encoder.opened([each.file.content or each.file.path for each in images])
        for (start, end, then), file in zip(images, now, strict=True):
            if then.digest != file.digest:
                raise RowError(f"its image {file.path!r} has changed. Prepare it again from its source.", "bad_image")
            if len(examples) > 1 or not 0 <= start < end < len(example.ids) or example.weights[start:end].any():
                raise RowError(f"its tokens no longer match its {IMAGES_KEY}. Prepare it again from its source.")
        return example._replace(images=images)

    def fit(self, drafted: Drafted, tokens: Sequence[Authored]) -> Sequence[Fitted]:
        candidates = drafted.candidates or [self.encoder.weigh(each) for each in tokens]
        return self._fitter.fit_row(candidates, drafted.readings[0].conversation)


class SquadTask(SFTTask):
    """Reads every row as a passage with a question, whatever other columns it has."""

    stored_name = "read_passage"

    def read_text(self, row: Row) -> ReadRow:
        return row, read_passage(row, self.options)
