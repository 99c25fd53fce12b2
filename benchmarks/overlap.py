"""`check --val`: its time and memory on many rows, and its misses and false alarms on public data.

python benchmarks/overlap.py speed [--rows N] [--template]
python benchmarks/overlap.py accuracy [--show]
"""

import argparse
import json
import random
import re
import resource
import string
import tempfile
import time
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import corpora

from nemo_sft import check_dataset
from nemo_sft.tokenization.loading import adapt, load_tokenizer

KINDS = ("validation_overlap", "similar_prompt", "shared_passage")
_PLANTED = 100


def chat(*turns: str, system: str = "") -> dict:
    messages = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(turns)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages}


def public(name: str) -> list:
    text = (corpora._SHARED / "data" / name).read_text()
    return [json.loads(line) for line in text.splitlines()] if name.endswith("l") else json.loads(text)


def xquad(language: str) -> list[dict]:
    return [
        {"context": passage["context"], "question": each["question"], "answer": each["answers"][0]["text"]}
        for article in public(f"xquad.{language}.json")["data"]
        for passage in article["paragraphs"]
        for each in passage["qas"]
    ]


def preamble(problems: list[dict]) -> str:
    shots = "".join(f"Question: {each['question']}\nAnswer: {each['answer']}\n\n" for each in problems[:3])
    return f"Solve the last problem as the examples are solved.\n\n{shots}Question: "


def speed(tokenizer: object, rows: int, template: bool) -> None:
    """Questions are drawn from GSM8K's chain of words, so they share stock phrases as real ones do."""
    problems, rng, following = public("gsm8k_train.jsonl"), random.Random(0), {}
    for each in problems:
        words = ["", *each["question"].split()]
        for word, after in zip(words, [*words[1:], ""], strict=True):
            following.setdefault(word, []).append(after)

    def question() -> str:
        words = [""]
        while len(words) < 45:
            words.append(rng.choice(following[words[-1]]))
        return " ".join(filter(None, words))

    start, train = preamble(problems) * template, [question() for _ in range(rows)]
    test = [*map(str.upper, train[:_PLANTED]), *(question() for _ in range(rows // 10 - _PLANTED))]
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, name) for name in ("train.jsonl", "val.jsonl")]
        for path, questions in zip(paths, (train, test), strict=True):
            with path.open("w") as file:
                file.writelines(json.dumps(chat(start + each, "42")) + "\n" for each in questions)
        for name, val in (("check", None), ("check --val", paths[1])):
            before = time.process_time()
            report = check_dataset(paths[0], tokenizer, val=val, num_proc=1, progress=False)
            seconds, peak = time.process_time() - before, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
            print(f"{name}: {seconds:.1f} s of processor time, peak {peak:,} MiB")
    print(f"{rows:,} rows against {len(test):,}, with {_PLANTED} planted:")
    print(*(f"  {each.kind}: {each.extent}" for each in report.findings if each.overlap), sep="\n")


def with_typo(text: str) -> str:
    word = max(re.findall(r"[^\W\d]+", text), key=len)
    return text.replace(word, word[:1] + word[2:], 1)


VARIATIONS: dict[str, Callable[[str], dict]] = {
    "no answer": lambda text: {"question": text},
    "other answer, system text and format": lambda text: chat(text, "No idea.", system="Be brief."),
    "capitals and spacing": lambda text: {"prompt": " " + text.upper().replace(" ", "  \n")},
    "no punctuation": lambda text: {"prompt": text.translate(dict.fromkeys(map(ord, string.punctuation + "，。？、")))},
    "full-width and decomposed": lambda text: {
        "prompt": unicodedata.normalize("NFD", text).translate({code: code + 0xFEE0 for code in range(33, 127)})
    },
    "wrapper": lambda text: {"prompt": f"Solve this: {text}\nThink step by step, and put the answer in a box."},
    "varied wrappers": lambda text: {"prompt": f"Problem {random.randrange(10**6)}: {text}"},
    "typo": lambda text: {"prompt": with_typo(text)},
}


def cases() -> Iterator[tuple[str, list, list]]:
    """A name, training rows and validation rows. A name says whether all of these leak, or none should."""
    problems, rng = public("gsm8k_train.jsonl"), random.Random(0)
    alpaca = {f"{each['instruction']}\n{each['input']}".strip(): each for each in public("alpaca_en_demo.json")}
    sets = {
        "GSM8K": [each["question"] for each in problems[:1500]],
        "Alpaca": list(alpaca),
        "Chinese questions": list(dict.fromkeys(each["question"] for each in xquad("zh"))),
    }
    for name, prompts in sets.items():
        train, leaked = [chat(each, "Yes.") for each in prompts], rng.sample(prompts, 200)
        for variation, vary in VARIATIONS.items():
            yield f"all: {name}, {variation}", train, list(map(vary, leaked))
        test = [{"prompt": each} for each in leaked]
        yield f"all: {name}, later turn", [chat("Hi", "Hello.", each, "Yes.") for each in prompts], test
        yield (
            f"all: {name}, wrapper in training",
            [chat(f"Answer this: {each} Be brief.", "Yes.") for each in prompts],
            test,
        )
        yield f"none: {name}, disjoint", train[:-200], train[-200:]
    for language in ("en", "zh"):
        rows = xquad(language)
        chats = [chat(f"Passage: {each['context']}\n\nQuestion: {each['question']}", each["answer"]) for each in rows]
        for form, own in (("columns", rows), ("chats", chats)):
            by_question = [each for number, each in enumerate(own) if number % 10], own[::10]
            yield f"all: XQuAD {language} as {form}, split by question", *by_question
            cut = next(
                place for place in range(1000, len(rows)) if rows[place]["context"] != rows[place - 1]["context"]
            )
            yield f"none: XQuAD {language} as {form}, split by passage", own[:cut], own[cut:]
    yield "none: all GSM8K, disjoint", problems[:-1000], problems[-1000:]
    start, asked = preamble(problems), sets["GSM8K"]
    shots = [text for each in problems[:3] for text in each.values()]
    forms = {
        "system text": lambda text: chat(text, "Yes.", system=start),
        "few-shot preamble": lambda text: chat(f"{start}{text}\nAnswer:", "Yes."),
        "few-shot turns": lambda text: chat(*shots, text, "Yes."),
        "hi and yes": lambda text: chat("hi", "Hello.", text, "Shall I?", "yes", "Done."),
    }
    for name, form in forms.items():
        for count in (2, 200):
            yield f"none: shared {name}", list(map(form, asked[3 : 3 + 5 * count])), list(map(form, asked[-count:]))
    yield (
        "none: worked examples from the training rows",
        problems[:1000],
        list(map(forms["few-shot preamble"], asked[-200:])),
    )
    for name in ("glaive_toolcall_en_demo.json", "dpo_en_demo.json", "reason_tool_use_demo_50.jsonl"):
        rows = [{key: each[key] for key in each if key != "rejected"} for each in public(name)]
        yield f"unknown: {name}, last fifth", rows[: -len(rows) // 5], rows[-len(rows) // 5 :]


def accuracy(tokenizer: object, show: bool) -> None:
    random.seed(0)
    print("rows", *KINDS, "case", sep="\t")
    for name, train, val in cases():
        options = {"preference": "chosen"} if "dpo" in name else {}
        report = check_dataset(train, tokenizer, val=val, num_proc=1, progress=False, **options)
        found = [each for each in report.findings if each.overlap]
        counts = Counter({each.kind: each.overlap.validation_rows for each in found})
        print(len(val), *(counts[kind] for kind in KINDS), name, sep="\t")
        for finding in found if show and not name.startswith("all") else ():
            for origin, twin in {
                twin: (origin, twin) for origin, twin in zip(finding.origins, finding.twins, strict=True)
            }.values():
                print(f"    {finding.kind}\n      {str(train[origin.row])[:420]}\n      {str(val[twin.row])[:420]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["speed", "accuracy"])
    parser.add_argument("--rows", type=int, default=100_000, help="Training rows. The validation rows are a tenth.")
    parser.add_argument("--template", action="store_true", help="Start every row with the same three worked examples.")
    parser.add_argument("--show", action="store_true", help="Print the matches where none may be expected.")
    arguments = parser.parse_args()
    tokenizer = adapt(load_tokenizer(corpora.SMOLLM2))
    if arguments.measure == "speed":
        speed(tokenizer, arguments.rows, arguments.template)
    else:
        accuracy(tokenizer, arguments.show)


if __name__ == "__main__":
    main()
