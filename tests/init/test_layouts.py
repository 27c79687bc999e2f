"""`init` and `build` on made-up rows in the layouts of public corpora."""

import json
import random

import pytest
import yaml

from tests.fields.test_speech import noise
from tests.project import SMOL

rng = random.Random(0)
WORDS = [
    "the",
    "ferry",
    "kettle",
    "ladder",
    "arrived",
    "left",
    "quay",
    "at",
    "dawn",
    "with",
    "a",
    "red",
    "sail",
    "and",
    "nobody",
    "saw",
    "it",
    "come",
    "back",
    "to",
    "harbour",
]
ROWS = range(24)


def text(count=8):
    return " ".join(rng.choices(WORDS, k=count))


def table(head, row, delimiter=","):
    return ([delimiter.join(head.split())] if head else []) + [delimiter.join(map(str, row(n))) for n in ROWS]


def records(make):
    return list(map(make, ROWS))


def tagged(line):
    return "\n\n".join("\n".join(line(word, at) for at, word in enumerate(text(5).split())) for _ in ROWS) + "\n"


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": each} for n, each in enumerate(texts)]


def bio(at):
    return ["B-LOC", "I-LOC", "O", "O", "O"][at]


# For each corpus: its files, and what a careful person would make of them, as the type and columns of each field.
CORPORA = {
    "AG News": (
        {"train.csv": table("", lambda n: (f'"{n % 4 + 1}"', f'"{text(5)}"', f'"{text(20)}"'))},
        ["text column2 column3", "label column1"],
    ),
    "SST-2": (
        {"train.tsv": table("sentence label", lambda n: (text(), n % 2), "\t")},
        ["text sentence", "label label"],
    ),
    "CoLA": (
        {"train.tsv": table("", lambda n: (f"gj0{n % 3}", n % 2, "*" * (1 - n % 2), text() + "."), "\t")},
        ["text column4", "label column2"],
    ),
    "QNLI": (
        {
            "train.tsv": table(
                "index question sentence label",
                lambda n: (n, text(), f'"{text()}" he said', ("entailment", "not_entailment")[n % 2]),
                "\t",
            )
        },
        ["text question sentence", "label label"],
    ),
    "QQP": (
        {
            "train.tsv": table(
                "id qid1 qid2 question1 question2 is_duplicate",
                lambda n: (n, 2 * n, 2 * n + 1, text(), text(), n % 2),
                "\t",
            )
        },
        ["text question1 question2", "label is_duplicate"],
    ),
    "Jigsaw": (
        {
            "train.csv": table(
                "id comment_text toxic obscene insult",
                lambda n: (f"f{n}a", f'"{text()}\n{text()}"', n % 2, n % 3 // 2, n % 5 // 4),
            )
        },
        ["text comment_text", "label toxic", "label obscene", "label insult"],
    ),
    "TweetEval": (
        {
            "train_text.txt": records(lambda n: text()),
            "train_labels.txt": records(lambda n: str(n % 3)),
            "mapping.txt": "0\tnegative\n1\tneutral\n2\tpositive\n",
        },
        ["text text", "label label"],
    ),
    "MR": (
        {"rt-polarity.pos": records(lambda n: text()), "rt-polarity.neg": records(lambda n: text())},
        ["text text", "label _file"],
    ),
    "Sentiment140": (
        {
            "training.csv": table(
                "",
                lambda n: (
                    f'"{n % 2 * 4}"',
                    f'"{1467810369 + n}"',
                    f'"Mon Apr 06 22:19:{n:02} PDT 2009"',
                    '"NO_QUERY"',
                    f'"user{n}"',
                    f'"{text()}"',
                ),
            )
        },
        ["text column6", "label column1"],
    ),
    "BoolQ": (
        {
            "train.jsonl": records(
                lambda n: {"question": text(), "title": text(2), "answer": n % 2 == 0, "passage": text(40)}
            )
        },
        ["text question passage", "label answer"],
    ),
    "Emotion": (
        {"train.txt": table("", lambda n: (text(), ("joy", "anger", "fear")[n % 3]), ";")},
        ["text column1", "label column2"],
    ),
    "20 Newsgroups": (
        {
            f"20news-bydate-train/{group}/{n}": f"From: x\nSubject: {text()}\n\n{text(30)}\n"
            for n in range(12)
            for group in ("sci.med", "rec.autos")
        },
        ["text text", "label _folder"],
    ),
    "SNIPS": (
        {
            "train/seq.in": records(lambda n: text(5)),
            "train/seq.out": records(lambda n: " ".join(map(bio, range(5)))),
            "train/label": records(lambda n: ("Play", "Book")[n % 2]),
        },
        ["text words", "tags tags", "label label"],
    ),
    "WikiANN": (
        {
            "train.jsonl": records(
                lambda n: {
                    "tokens": text(5).split(),
                    "ner_tags": [5, 6, 0, 0, 0],
                    "langs": ["en"] * 5,
                    "spans": ["LOC: the quay"],
                }
            )
        },
        ["text tokens", "tags ner_tags"],
    ),
    "Few-NERD": (
        {"train.txt": tagged(lambda word, at: f"{word}\t{'O' if at else 'person-actor'}")},
        ["text words", "tags tags"],
    ),
    "MIT Restaurants": (
        {"restauranttrain.bio": tagged(lambda word, at: f"{bio(at)}\t{word}")},
        ["text words", "tags tags"],
    ),
    "Europarl": (
        {f"europarl-v7.fr-en.{language}": records(lambda n: text()) for language in ("en", "fr")},
        ["text source", "text target"],
    ),
    "OPUS-100": (
        {"train.jsonl": records(lambda n: {"translation": {"de": text(), "en": text()}})},
        ["text translation.de", "text translation.en"],
    ),
    "Tatoeba": (
        {
            "fra.txt": table(
                "",
                lambda n: (
                    text(3) + ".",
                    text(4) + ".",
                    f"CC-BY 2.0 (France) Attribution: tatoeba.org #{n} & #{n + 9}",
                ),
                "\t",
            )
        },
        ["text column1", "text column2"],
    ),
    "CNN/DailyMail": (
        {"train.csv": table("id article highlights", lambda n: (f"a{n}", text(80), text(12)))},
        ["text article", "text highlights"],
    ),
    "SQuAD 2": (
        {
            "train.jsonl": records(
                lambda n: {
                    "id": f"q{n}",
                    "title": "Ferry",
                    "context": f"Oban {text(30)}",
                    "question": text(),
                    "answers": {"text": ["Oban"] * (n % 2), "answer_start": [0] * (n % 2)},
                }
            )
        },
        ["text question context", "span answers.answer_start answers.text", "string id"],
    ),
    "CommonsenseQA": (
        {
            "train_rand_split.jsonl": records(
                lambda n: {
                    "answerKey": "ABC"[n % 3],
                    "id": f"q{n}",
                    "question": {
                        "question_concept": "ferry",
                        "choices": [{"label": key, "text": text(2)} for key in "ABC"],
                        "stem": text(),
                    },
                }
            )
        },
        ["choices question.choices.text question.stem", "label answerKey"],
    ),
    "SWAG": (
        {
            "train.csv": table(
                "video-id fold-ind startphrase sent1 sent2 ending0 ending1 ending2 label",
                lambda n: (f"v{n}", n, text(), text(5), text(3), text(), text(), text(), n % 3),
            )
        },
        ["choices ending0 ending1 ending2 startphrase", "label label"],
    ),
    "Dolly": (
        {
            "dolly-15k.jsonl": records(
                lambda n: {"instruction": text(), "context": text(9) * (n % 2), "response": text(), "category": "qa"}
            )
        },
        ["chat instruction context response"],
    ),
    "OpenOrca": (
        {
            "train.jsonl": records(
                lambda n: {"id": f"t0.{n}", "system_prompt": text() * (n % 2), "question": text(), "response": text()}
            )
        },
        ["chat question response system_prompt"],
    ),
    "HH-RLHF": (
        {
            "train.jsonl": records(
                lambda n: {side: f"\n\nHuman: {n}?\n\nAssistant: {text()}" for side in ("chosen", "rejected")}
            )
        },
        ["chat chosen", "chat rejected"],
    ),
    "KTO mix": (
        {
            "train.jsonl": records(
                lambda n: {"prompt": turns(text()), "completion": turns("", text())[1:], "label": n % 2 == 0}
            )
        },
        ["chat prompt completion", "label label"],
    ),
    "FLEURS": (
        {
            "train.tsv": table(
                "",
                lambda n: (n, "a.wav", text().capitalize() + ".", text(), "t h e | f e r r y |", 16000, "MALE"),
                "\t",
            ),
            "audio/train/a.wav": None,
        },
        ["audio column2", "text column4"],
    ),
    "ESC-50": (
        {
            "meta/esc50.csv": table(
                "filename fold target category esc10",
                lambda n: ("a.wav", n % 5 + 1, n % 3, ("dog", "rain", "sea")[n % 3], n % 2 == 0),
            ),
            "audio/a.wav": None,
        },
        ["audio filename", "label target"],
    ),
}
# Layouts that once gave something senseless.
CORPORA |= {
    "CoNLL-2003": (
        {
            f"eng.{split}": "-DOCSTART- -X- -X- O\n\n" + tagged(lambda word, at: f"{word} NN I-NP {bio(at)}")
            for split in ("train", "testa", "testb")
        },
        ["text words", "tags tags"],
    ),
    "numbered CoNLL": (
        {"train.conll": tagged(lambda word, at: f"{at + 1}\t{word}\t{bio(at)}\t{'-' if at else 'ann1'}")},
        ["text words", "tags tags"],
    ),
    "PubMedQA": (
        {"qa.json": json.dumps({f"q{n}": {"text": text(), "label": "yn"[n % 2]} for n in ROWS})},
        ["text text", "label label"],
    ),
    "pandas": (
        {"a.json": json.dumps({"text": {n: text() for n in ROWS}, "label": {n: n % 2 for n in ROWS}})},
        ["text text", "label label"],
    ),
    "CLINC": (
        {
            "all.json": json.dumps(
                {split: records(lambda n: [text(), "ab"[n % 2]]) for split in ("val", "train", "test")}
            )
        },
        ["text column1", "label column2"],
    ),
    "fastText": ({"train.txt": records(lambda n: f"__label__{'ab'[n % 2]} {text()}")}, ["text text", "label label"]),
    "TREC": (
        {"train_5500.label": records(lambda n: f"{('DESC:manner', 'NUM:date')[n % 2]} {text()} ?")},
        ["text text", "label label"],
    ),
    "SNLI": (
        {
            "train.jsonl": records(
                lambda n: {
                    "gold_label": "ab-"[n % 3],
                    "sentence1": text(),
                    "sentence2": text(),
                    "sentence1_parse": text(),
                }
            )
        },
        ["text sentence1 sentence2", "label gold_label"],
    ),
    "multi-hot": (
        {"train.jsonl": records(lambda n: {"text": text(), "labels": [n % 2, 0, 1]})},
        ["text text", "number labels"],
    ),
    "SMS spam": ({"sms.csv": table("v1 v2", lambda n: (("ham", "spam")[n % 2], text()))}, ["text v2", "label v1"]),
    "LJSpeech": (
        {"metadata.csv": table("", lambda n: ("a", own := f'"{text()}, he said', own), "|"), "wavs/a.wav": None},
        ["audio column1", "text column3"],
    ),
    "SpeechBrain": (
        {"m.csv": table("wav start stop words", lambda n: ("a.wav", n, 8000, text())), "a.wav": None},
        ["audio wav", "text words"],
    ),
    "a column of splits": (
        {
            "a.csv": table("text label split", lambda n: (text(), n % 2, "train"))[:25]
            + table("", lambda n: (text(), n % 2, "test"))
        },
        ["text text", "label label"],
    ),
    "UltraFeedback": (
        {
            "train.jsonl": records(
                lambda n: {
                    "prompt": f"{n}?",
                    "chosen": turns(f"{n}?", text()),
                    "rejected": turns(f"{n}?", text()),
                    "messages": turns("a", "b"),
                }
            )
        },
        ["chat prompt chosen", "chat prompt rejected"],
    ),
    "LLaMA-Factory's pairs": (
        {
            "train.json": json.dumps(
                records(
                    lambda n: {
                        "conversations": [{"from": "human", "value": text()}],
                        "chosen": {"from": "gpt", "value": text()},
                        "rejected": {"from": "gpt", "value": text()},
                    }
                )
            )
        },
        ["chat conversations chosen", "chat conversations rejected"],
    ),
    "prompts": (
        {"train.jsonl": records(lambda n: {"prompt": turns(text()), "answer": str(n)})},
        ["chat prompt", "string answer"],
    ),
    "token ids": (
        {"train.jsonl": records(lambda n: {"input_ids": [5, n], "labels": [-100, n], "attention_mask": [1, 1]})},
        ["tokens input_ids labels"],
    ),
}


def described(name, settings):
    keys = (
        "column",
        "prompt",
        "completion",
        "context",
        "start",
        "text",
        "system",
        *["labels"] * (settings["type"] == "tokens"),
    )
    values = [settings[key] for key in keys if key in settings] or [name]
    return " ".join([settings["type"], *(" ".join(each) if isinstance(each, list) else each for each in values)])


@pytest.mark.parametrize("name", CORPORA)
def test_init_makes_of_a_corpus_what_a_careful_person_would(project, hub, name):
    hub(SMOL)
    files, expected = CORPORA[name]
    for path, content in files.items():
        project.write(f"c/{path}", content or "")
        if content is None:
            noise(project, f"c/{path}", 16000)
    project.cli("init", "c", "--name", "data")
    project.build()
    config = yaml.safe_load((project.root / "config.yaml").read_text())["datasets"]["data"]
    assert [described(*field) for field in config["fields"].items()] == expected
    rows = {split: own["rows_kept"] for split, own in project.manifest["splits"].items()}
    assert rows.pop("train") == 24 * (1 + (name == "MR")) and set(rows.values()) <= {24}
    assert len(rows) == {"CoNLL-2003": 2, "CLINC": 2, "a column of splits": 1}.get(name, 0)
    if name == "Europarl":
        assert config["splits"]["train"]["source"].endswith(".fr")
    if name == "SNLI":
        assert project.manifest["fields"]["gold_label"]["classes"] == ["a", "b"]
    if expected[-1] == "tags tags":
        assert "O" in project.manifest["fields"]["tags"]["classes"] and set(project.texts("words")[0].split()) <= set(
            WORDS
        )


def test_all_splits_of_a_translation_run_in_one_direction(project):
    files = [project.write(name, records(lambda n: text())) for name in ("train.en", "train.de", "val.de", "val.en")]
    splits = yaml.safe_load(project.cli("init", *files, "--name", "d", "-o", "-"))["datasets"]["d"]["splits"]
    assert [own["source"] for own in splits.values()] == ["train.en", "val.en"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"a.csv": table("x y", lambda n: (n, n / 7))},
            "read as csv, has no column that looks like text or audio. Its columns: x ('0')",
        ),
        ({"a.json": json.dumps({f"k{n}": text() for n in range(99)})}, "is one large row"),
        ({"dev.txt": text(), "test.txt": text()}, "none is `train`"),
        ({f"train.{language}": text() for language in ("en", "de", "fr")}, "Name those of two"),
        ({"a.txt": "café au lait\n".encode("cp1252")}, "--encoding"),
    ],
)
def test_init_says_what_it_saw_where_it_cannot_tell(project, files, message):
    assert message in project.cli("init", *(project.write(*file) for file in files.items()), status=1)
    assert not (project.root / "config.yaml").exists()
