"""Ids, labels and tensors against each family's own processor."""

import copy
import pickle

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import DataCollatorForSeq2Seq, Idefics2Processor, LlavaProcessor, Trainer, TrainingArguments

from nemo_sft import (
    NoSupervisionError,
    PackingCollator,
    PaddingCollator,
    PromptCollator,
    SFTDataError,
    SFTDataModule,
    make_prompt_dataset,
    make_sft_dataset,
)
from nemo_sft.tokenization.loading import adapt
from tests.encoding import stock
from tests.images import families
from tests.images.checks import assert_gives, assert_same, batch_of, trained_text, vqa
from tests.images.families import ask, picture, processors_own, say

CHATS = [
    [ask(picture(0), "What is it?"), say("A cat.")],
    [ask("Hello"), say("Hi.")],
    [
        ask("Compare\n", picture(1, (20, 50)), picture(2, (64, 16)), "\n these."),
        say("Alike."),
        ask(picture(3, (9, 11))),
        say("A third."),
    ],
    [ask("The question comes first. ", picture(0)), say("Yes.")],
]
ROWS = [{"messages": chat} for chat in CHATS]


def assert_slots_marked(batch, ids, qwen):
    """Qwen's processor marks them from transformers 5 on."""
    if "mm_token_type_ids" in qwen(text="a"):
        assert torch.equal(batch["mm_token_type_ids"] == 1, ids == qwen.image_token_id)


def test_a_padded_batch_is_the_processor_s_own(processor):
    dataset = make_sft_dataset(ROWS, processor)
    assert_same(PaddingCollator(processor)(list(dataset)), processors_own(processor, CHATS))
    eos = processor.tokenizer.eos_token
    said = [[reply.strip() for reply in trained_text(row, processor).split(eos)] for row in dataset]
    assert said == [["A cat.", ""], ["Hi.", ""], ["Alike.", "A third.", ""], ["Yes.", ""]]


def test_a_batch_of_text_from_data_with_images_has_the_processor_s_keys(processor):
    row = make_sft_dataset(ROWS, processor)[1]
    assert_same(PaddingCollator(processor)([row]), processors_own(processor, CHATS[1:2]))


def test_prompts_are_the_processor_s_own(processor):
    prompts = make_prompt_dataset(ROWS, processor)
    expected = processors_own(processor, [chat[:-1] for chat in CHATS], side="left", add_generation_prompt=True)
    assert_same(PromptCollator(processor)(prompts[:]), expected)
    assert_same(PromptCollator(processor)(list(prompts)), expected)
    assert list(prompts["references"]) == [["A cat."], ["Hi."], ["A third."], ["Yes."]]


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_pack_has_each_image_s_own_tensors_in_token_order(family):
    processor = families.tiny_processor(family)
    batch = PackingCollator(processor)(list(make_sft_dataset(ROWS, processor)))
    alone = [processors_own(processor, [chat]) for chat in CHATS]
    parts = [part for chat in CHATS for message in chat for part in message["content"] if part["type"] == "image"]
    images = [processors_own(processor, [[ask(part["image"], "a")]]) for part in parts]
    for key in alone[0].keys() - {"attention_mask"}:
        if alone[0][key].shape == alone[0]["input_ids"].shape:
            assert torch.equal(batch[key], torch.cat([each[key] for each in alone], 1)), key
            continue
        rest = batch[key].clone()
        for tensor in (each[key] for each in images):
            place = tuple(map(slice, tensor.shape))
            assert torch.equal(rest[place], tensor), key
            rest[place] = 0
            assert not rest[: len(tensor)].any(), key
            rest = rest[len(tensor) :]
        assert not len(rest), key


@pytest.mark.parametrize("family", families.FAMILIES)
def test_sizes_learned_from_blanks_hold_for_real_images(family):
    processor = families.tiny_processor(family)
    sizes = torch.randint(8, 120, (24, 2), generator=torch.Generator().manual_seed(0)).tolist()
    chats = [[ask(picture(seed, size), "What?"), say("That.")] for seed, size in enumerate(sizes)]
    assert_gives([{"messages": chat} for chat in chats], processor, chats)


@pytest.mark.parametrize(
    ("family", "name"), [("qwen2_5_vl",) * 2, ("qwen3_vl",) * 2, ("gemma3",) * 2, ("llava", "llava_next")]
)
def test_published_templates(family, name):
    processor = families.new_processor(family)
    processor.chat_template = stock.source(name)
    assert_gives(ROWS, processor, CHATS)


def test_a_family_whose_images_change_their_neighbours_is_refused():
    tiny, sizes = families.new_processor("idefics3"), {"shortest_edge": 8, "longest_edge": 16}
    images = families.on_pillow("Idefics2ImageProcessor", size=sizes)
    processor = Idefics2Processor(images, tiny.tokenizer, image_seq_len=4, chat_template=tiny.chat_template)
    assert_gives(ROWS[1:2], processor, CHATS[1:2])
    with pytest.raises(SFTDataError, match="cannot be prepared with this Idefics2Processor"):
        make_sft_dataset(ROWS, processor)


@pytest.mark.usefixtures("smolvlm_loads")
def test_smolvlm_s_tiles():
    chats = [[ask(picture(0, (300, 100)), "What?"), say("Wide.")], [ask(picture(1, (90, 100)), "And?"), say("Square.")]]
    assert_gives([{"messages": chat} for chat in chats], families.smolvlm_processor(1024), chats)


def test_text_that_a_processor_writes_around_crops():
    processor = families.new_processor("gemma3")

    class Cropping(type(processor)):
        def __call__(self, **arguments):
            crops = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}
            return super().__call__(**arguments, **crops)

    processor.__class__ = Cropping
    assert len(processors_own(processor, CHATS[:1])["pixel_values"]) > 1
    assert_gives(ROWS, processor, CHATS)


def test_a_sentencepiece_tokenizer(llama2):
    tiny, tokenizer = families.tiny_processor("llava"), copy.deepcopy(llama2)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"], "pad_token": "<pad>"})
    processor = LlavaProcessor(tiny.image_processor, tokenizer, patch_size=8, chat_template=tiny.chat_template)
    assert_gives(ROWS, processor, CHATS)


@pytest.mark.parametrize(
    "options", [{"loss_on": "full"}, {"prompt_weight": 0.5}, {"loss_on": "full", "history": "rounds"}]
)
def test_slots_are_never_trained(qwen, options):
    (row,) = make_sft_dataset(ROWS[2:3], qwen, **options)
    assert "<|image_pad|>" not in trained_text(row, qwen)
    assert "Compare" in trained_text(row, qwen)
    assert len(PaddingCollator(qwen)([row])["image_grid_thw"]) == 3


@pytest.mark.parametrize("options", [{"shift_labels": True}, {"pad": True}, {"streaming": True}, {"fast": False}])
def test_other_forms_of_rows_give_the_same_pixels(qwen, options):
    batch, expected = batch_of(ROWS, qwen, 256, **options), processors_own(qwen, CHATS)
    assert torch.equal(batch["pixel_values"], expected["pixel_values"])
    assert_slots_marked(batch, batch["input_ids"], qwen)


@pytest.mark.parametrize("keep", [None, "keep"])
def test_a_typed_image_token_stays_text(processor, keep):
    tokens = [processor.image_token, getattr(processor.tokenizer, "image_token", "")]
    typed = f"Is <image> or {' or '.join(tokens)} a token?"
    rows = [{"messages": [ask(picture(0), typed), say(typed)]}, {"messages": [ask(typed), say("No.")]}, {"text": typed}]
    with pytest.warns(UserWarning, match="spelt out"):
        dataset = make_sft_dataset(rows, processor, special_tokens_in_text=keep)
    ids = processor.tokenizer.convert_tokens_to_ids(list(filter(None, tokens)))
    for row, images in zip(dataset, (1, 0, 0), strict=True):
        assert len(row["image_slots"]) == images
        text = list(row["input_ids"])
        for image in row["image_slots"]:
            del text[image["start"] : image["end"]]
        assert set(ids).isdisjoint(text)
        assert typed in processor.tokenizer.decode(text)


def test_rows_of_text_get_no_new_column_or_key(processor):
    dataset = make_sft_dataset(ROWS[1:2], processor)
    assert dataset.column_names == ["input_ids", "labels", "attention_mask", "___PAD_TOKEN_IDS___"]
    assert PaddingCollator(processor)(list(dataset)).keys() == {"input_ids", "labels", "attention_mask"}


@pytest.mark.usefixtures("smolvlm_loads")
def test_a_model_s_name_gives_its_processor(tmp_path):
    processor = families.tiny_processor("idefics3")
    processor.save_pretrained(tmp_path)
    assert_same(batch_of(ROWS, str(tmp_path)), processors_own(type(processor).from_pretrained(tmp_path), CHATS))


def test_pixels_are_made_in_a_loader_s_workers(qwen):
    collator = pickle.loads(pickle.dumps(PaddingCollator(qwen)))
    (batch,) = DataLoader(make_sft_dataset(ROWS, qwen), batch_size=4, collate_fn=collator, num_workers=1)
    assert_same(batch, processors_own(qwen, CHATS))


# Cuts


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("family", "overflow"), [("qwen2_5_vl", "cut"), ("gemma3", "fit"), ("mistral3", "truncate")])
def test_a_cut_near_any_edge_takes_images_whole(family, overflow):
    processor = adapt(families.tiny_processor(family))
    images = [picture(seed, (40, 12 + 8 * seed)) for seed in range(3)]
    chat = [each for at, image in enumerate(images) for each in (ask("Look: ", image, f"Q{at}?" * 5), say(f"A{at}"))]
    whole = make_sft_dataset([{"messages": chat}], processor)[0]
    slots = {each["digest"]: whole["input_ids"][each["start"] : each["end"]] for each in whole["image_slots"]}
    counts = set()
    edges = [edge for each in whole["image_slots"] for edge in (each["start"], each["end"], each["end"] + 30)]
    for limit in (edge + step for edge in edges for step in (0, 1)):
        options = {"overflow": overflow, "loss_on": "full" if overflow == "cut" else "assistant", "shift_labels": True}
        try:
            rows = list(make_sft_dataset([{"messages": chat}], processor, limit, streaming=True, **options))
        except NoSupervisionError:
            continue
        for row in rows:
            assert len(row["input_ids"]) < limit
            counts.add(len(own := row.get("image_slots", ())))
            assert [row["input_ids"][each["start"] : each["end"]] for each in own] == [
                slots[each["digest"]] for each in own
            ]
        PaddingCollator(processor)(rows)  # It holds the slots against the processor's.
    assert counts >= {1, 2, 3}


def test_windows_each_have_the_first_request_s_image(qwen):
    later = [each for number in range(6) for each in (ask(f"Question {number}?"), say(f"Answer {number}."))]
    dataset = make_sft_dataset([{"messages": [*CHATS[0], *later]}], qwen, 150)
    assert len(dataset) > 1
    pixels = processors_own(qwen, CHATS[:1])["pixel_values"]
    assert all(torch.equal(PaddingCollator(qwen)([row])["pixel_values"], pixels) for row in dataset)


def test_a_reply_without_its_image_is_warned_of(qwen):
    chat = [*CHATS[0], ask("And what is behind it, to the left?"), say("A wall.")]
    with pytest.warns(UserWarning, match="without the last image before it"):
        make_sft_dataset([{"messages": chat}], qwen, 75)


def test_a_long_request_loses_text_and_keeps_its_images(qwen):
    chat = [ask("one " * 100, picture(0), "two " * 100, picture(1), "Which?"), say("Both.")]
    pixels = processors_own(qwen, [chat])["pixel_values"]
    with pytest.warns(UserWarning, match="cut to fit"):
        (row,), prompts = (make([{"messages": chat}], qwen, 200) for make in (make_sft_dataset, make_prompt_dataset))
    assert trained_text(row, qwen) == "Both.<|im_end|>"
    for batch in (PaddingCollator(qwen)([row]), PromptCollator(qwen)(prompts[:])):
        assert batch["input_ids"].shape[1] <= 200
        assert torch.equal(batch["pixel_values"], pixels)


def test_an_image_that_cannot_fit_stops_the_run(qwen):
    with pytest.raises(SFTDataError, match=r"row 0.*Raise it to"):
        make_sft_dataset(ROWS[:1], qwen, 16)
    with pytest.raises(SFTDataError, match=r"row 0.*images.*Raise seq_length"):
        make_prompt_dataset(ROWS[:1], qwen, 16)


@pytest.mark.parametrize("overflow", ["truncate", "cut"])
def test_a_cut_that_leaves_only_the_words_before_an_image_stops_the_run(qwen, overflow):
    with pytest.raises(NoSupervisionError, match=r"row 0.*image does not fit.*Raise it to"):
        make_sft_dataset(ROWS[:1], qwen, 16, loss_on="full", overflow=overflow)


@pytest.mark.filterwarnings("ignore:.*cut to fit")
def test_a_long_prompt_keeps_the_exchange_with_its_last_image(qwen):
    later = [each for number in range(6) for each in (ask(f"Question {number}?"), say(f"Answer {number}."))]
    kept = [*CHATS[0], *later[-2:]]
    (expected,) = make_prompt_dataset([{"messages": kept}], qwen)
    (prompt,) = make_prompt_dataset([{"messages": [*CHATS[0], *later]}], qwen, len(expected["input_ids"]) + 2)
    assert (prompt["input_ids"], len(prompt["image_slots"])) == (expected["input_ids"], 1)


def test_a_prompt_in_the_template_s_form_is_not_wrapped_again(qwen):
    row = {"prompt": "<|im_start|>user\n<image>Q<|im_end|>\n<|im_start|>assistant\n", "completion": "a"}
    for make in (make_sft_dataset, make_prompt_dataset):
        with pytest.raises(SFTDataError, match=r"row 0.*in the chat template's form already"):
            make([row | {"image": picture(0)}], qwen)


# Batches that would lack their pixels


def test_rows_and_collators_that_do_not_match_are_refused(qwen):
    dataset = make_sft_dataset(ROWS[:1], qwen)
    (row,) = dataset
    with pytest.raises(SFTDataError, match="only a processor"):
        PaddingCollator(qwen.tokenizer)([row])
    with pytest.raises(SFTDataError, match="without their image"):
        PaddingCollator(qwen)(list(dataset.remove_columns("image_slots")))
    with pytest.raises(SFTDataError, match="without their image"):
        PaddingCollator(qwen)([row | {key: row[key][2:] for key in ("input_ids", "labels", "attention_mask")}])
    for most in (256, 4096):
        with pytest.raises(SFTDataError, match="other tokens than its row has"):
            PaddingCollator(families.new_processor("qwen2_5_vl", max_pixels=most))([row])


@pytest.mark.parametrize("layout", ["nemo", "megatron", "maxtext"])
def test_other_layouts_refuse_images(qwen, layout):
    with pytest.raises(SFTDataError, match=f'layout="{layout}" has no room'):
        PackingCollator(qwen, 256, layout=layout)(list(make_sft_dataset(ROWS, qwen)))
    with pytest.raises(SFTDataError, match=f'layout="{layout}" has no room'):
        batches(ROWS, qwen, layout=layout)


def test_a_stock_trainer_trains_with_the_pixels_or_is_stopped(tmp_path):
    processor, model = families.tiny_processor("llava"), families.tiny_model("llava")
    dataset = make_sft_dataset(ROWS, processor)

    def train(collator, **settings):
        arguments = TrainingArguments(tmp_path, per_device_train_batch_size=4, max_steps=1, report_to=[], **settings)
        return Trainer(model, arguments, train_dataset=dataset, data_collator=collator).train().training_loss

    with pytest.raises(SFTDataError, match="without their images"):
        train(PaddingCollator(processor))
    with pytest.raises(SFTDataError, match="without their images"):
        train(DataCollatorForSeq2Seq(processor.tokenizer), remove_unused_columns=False)
    labels = PaddingCollator(processor)(list(dataset))["labels"]
    expected = model(**processors_own(processor, CHATS), labels=labels).loss.item()
    assert train(PaddingCollator(processor), remove_unused_columns=False) == pytest.approx(expected, rel=1e-5)


# The trainers' data


def batches(source, processor, **settings):
    module = SFTDataModule(source, tokenizer=processor, **{"seq_length": 512, "share_prefixes": False} | settings)
    module.setup("fit")
    return list(module.train_dataloader())


@pytest.mark.parametrize("settings", [{}, {"packing": False, "batch_size": 2}, {"streaming": True}, {"num_workers": 1}])
def test_a_data_module_s_batches_have_each_answer_s_own_image(qwen, settings):
    sizes = [(16 + 8 * number, 16) for number in range(5)]
    rows = [vqa(picture(number, size), answer=str(number)) for number, size in enumerate(sizes)]
    seen = []
    for batch in batches([*rows, {"question": "Text?", "answer": "!"}], qwen, seq_length=128, **settings):
        numbers = [int(each) for each in trained_text({"labels": batch["labels"].ravel()}, qwen) if each.isdigit()]
        if numbers:
            expected = processors_own(qwen, [[ask(picture(number, sizes[number]))] for number in numbers])
            assert torch.equal(batch["pixel_values"], expected["pixel_values"])
        assert_slots_marked(batch, batch["input_ids"], qwen)
        seen += numbers
    assert sorted(seen) == list(range(5))


@pytest.mark.parametrize("streaming", [False, True])
def test_a_tree_has_each_image_once_and_never_mixes_two_with_equal_ids(qwen, streaming):
    rows = [vqa(picture(image), f"Q{question}?", str(image)) for question in range(3) for image in range(3)]
    (batch,) = batches(rows, qwen, share_prefixes=True, streaming=streaming)
    ids, depths = batch["tree_ids"][0], batch["tree_depths"][0]
    assert_slots_marked(batch, batch["tree_ids"], qwen)
    (starts,) = torch.where((ids == qwen.image_token_id) & (depths == depths[ids == qwen.image_token_id].min()))
    assert len(starts) == len(batch["image_grid_thw"]) == 3
    answers = 0
    for cell, target in zip(batch["term_cells"], batch["term_targets"], strict=True):
        if (said := qwen.tokenizer.decode(target)).isdigit():
            # Cells are in depth-first order, so a cell's image is the last one before it.
            own = batch["pixel_values"].chunk(3)[int((starts < cell).sum()) - 1]
            assert torch.equal(own, processors_own(qwen, [[ask(picture(int(said)))]])["pixel_values"])
            answers += 1
    assert answers == 9
