import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tracemalloc

import pyarrow as pa
import pytest
from pyarrow import parquet

from pipeline import PrepadError
from pipeline.config import Read
from pipeline.errors import InputError
from pipeline.init.sampling import sample_of
from pipeline.sources.files import Files
from pipeline.sources.formats import table
from tests.project import sentences

CHARACTERS = {"text": {"type": "text", "tokenizer": {"kind": "char"}}}
LABELLED = CHARACTERS | {"label": {"type": "label"}}


def read(project, name, content, fields=CHARACTERS, **settings):
    project.build(project.write(name, content), fields, batching={"batch_size": 50}, **settings)
    return project.texts()


def lines(project):
    return [line for _, line in project.loader().origins(range(project.manifest["splits"]["train"]["examples"]))]


@pytest.fixture
def small_blocks(monkeypatch):
    for module in ("sources.formats.streams", "sources.formats.json_document", "sources.reading"):
        monkeypatch.setattr(f"pipeline.{module}.BLOCK_BYTES", 257)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "text\nnull\nNA\n007\n1e3\n", ["null", "NA", "007", "1e3"]),
        ("a.jsonl", '{"text": "2024-03-01"}\n{"text": 42}', ["2024-03-01", "42"]),
        ("a.jsonl", '{"text":"a","x":null}\n{"text":"b","x":"s"}\n{"text":"c","x":[0,3,"PER"]}\n', list("abc")),
        ("a.jsonl", '{"text":"a","x":NaN}\n\n{"text":"b","x":"\\ud83d"}\n', list("ab")),
        ("a.json", '[{"text":"a","x":NaN}]', ["a"]),
        ("a.txt", "one\u2028two\nthree\n", ["one\u2028two", "three"]),
        ("a.txt", "\ufeffone\r\n\r\n \r\ntwo", ["one", "two"]),
        ("a.txt", "one\rtwo\r", ["one", "two"]),
        ("a.tsv", 'id\ttext\na\t"hold on\nb\tfine\nc\tdone" she said\n', ['"hold on', "fine", 'done" she said']),
        ("a.tsv", 'id\ttext\na\t"say ""hi"""\nb\t"two\nlines"\n', ['say "hi"', "two\nlines"]),
        ("a.json", '{"text": "a"}\n{"text": "b"}\n', list("ab")),
        ("a.jsonl", '[\n{"text": "a"},\n{"text": "b"}]', list("ab")),
        ("a.csv", 'text,n\n5" disk,1\ntext,n\nb,2\n', ['5" disk', "b"]),
        ("a.csv", "text\none; two\nthree; four\n", ["one; two", "three; four"]),
        ("Mes 'données' [1] $x.CSV", "text\na\n", ["a"]),
    ],
)
def test_texts_are_kept_as_typed(project, name, content, expected):
    assert read(project, name, content) == expected


CLEAN = 'text,label\n"a, b",x\nc,y\n'


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.rstrip(),
        '\ntext,label\n\n"a, b",x\n,\n  \nc,y\n\n',
        "text;label\na, b;x\nc;y\n",
        "text\tlabel\na, b\tx\nc\ty\n",
        "text|label\na, b|x\nc|y\n",
        "sep=;\ntext;label\na, b;x\nc;y\n",
        "Export of January\n\n" + CLEAN,
        "Export of January,\n,\n" + CLEAN,
        CLEAN.replace("\n", ",\n"),
        'text,label\n"a, b",x,\nc,y,\n',
        ' TEXT , Label\n"a, b", x \nc,y\n',
        ',text,label\n0,"a, b",x\n1,c,y\n',
        '"text","label"\n"a, b","x"\n"c","y"\n',
    ],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(project, content):
    assert read(project, "a.csv", content, LABELLED) == ["a, b", "c"]
    assert project.manifest["fields"]["label"]["classes"] == ["x", "y"]
    assert project.manifest["splits"]["train"]["rows_read"] == 2


def test_long_records_are_read_whole(project):
    assert read(project, "a.jsonl", [{"text": "ab " * 1_000_000}]) == ["ab " * 1_000_000]
    assert read(project, "a.csv", f'text\n"{"a," * 100_000}"\n') == ["a," * 100_000]


FAULTS = [
    ("a.csv", 'text,n\na,1\n"b,2\nc,3\n', "a.csv, line 3: the quote opened here never closes"),
    ("a.csv", 'text,n\na,1\n"b,2\n"c",3\n', "a.csv, line 3: the quote opened here never closes"),
    ("a.csv", "text,n\na,1\nb,2,3\nc,3\n", "a.csv, line 3: this row has 3 fields"),
    ("a.csv", b"text,n\na,1\ncaf\xe9,2\nc,3\n", r"(?s)a.csv, line 3: this is not utf-8.*read.encoding"),
    ("a.txt", b"a\n\ncaf\xe9\nc\n", r"(?s)a.txt, line 3: .*read.encoding"),
    ("a.jsonl", '{"text":"a"}\n\n{"text":"\\ud83d"}\n{"text":"c"}', r"(?s)a.jsonl, line 3: .*surrogate.*Remove"),
    ("a.jsonl", '{"text":"a"}\n\n{"text":"b\n{"text":"c"}', "a.jsonl, line 3: not valid JSON"),
    (
        "a.jsonl",
        '{"text":"a"}\n\n{"txt":"b","id":1}\n{"text":"c"}',
        "line 3: there is no column 'text'.*found: txt, id",
    ),
    ("a.jsonl", '{"text":"a"}\n\n{"text":{"en":"b"}}\n{"text":"c"}', "line 3: column 'text' should hold text"),
    ("a.jsonl", '{"text":"a"}\n\n{"x":' + "[" * 99_999 + '\n{"text":"c"}', "line 3: .*nested over the limit"),
    ("a.json", '[{"text":"a"},\n\n{"text":null},\n{"text":"c"}]', "a.json, line 3: column 'text' has no value"),
    ("a.json", '[{"text":"a"},\n\n7,\n{"text":"c"}]', "a.json, line 3: a record must be a JSON object"),
]


@pytest.mark.parametrize(("name", "content", "message"), FAULTS, ids=range(len(FAULTS)))
def test_a_bad_row_is_an_error_with_its_line_or_is_skipped_and_recorded(project, name, content, message):
    with pytest.raises(PrepadError, match=message):
        read(project, name, content)
    assert not (project.dataset / "manifest.json").exists()
    assert read(project, name, content, on_bad_row="skip") == ["a", "c"]
    assert [line for line, _ in project.rejects()] == [3]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "txt,label\na,b\n", "a.csv, line 1: there is no column 'text'. Did you mean 'txt'.*txt, label"),
        ("a.csv", "text,text\na,b\n", "2 columns named 'text'"),
        ("a.csv", "text\n", "has no rows"),
        ("a.csv", "text\na\n".encode("utf-16"), "(?s)line 1: .*read.encoding"),
        ("a.txt", "some text\n".encode("utf-16-le"), "(?s)line 1: .*read.encoding"),
        ("a.tsv", 'id\ttext\na\t"quoted"\nb\tplain\n', "(?s)line 2: the quotes.*read.quoting"),
        ("a.json", '[{"text": "a"},\n{"text": "b"', "a.json, line 2: not valid JSON"),
        ("a.json", '{"data": [{"text": "a"}]}', "found: data"),
        ("a.json", "[" * 100_000, "nested over the limit"),
        (
            "a.txt.gz",
            gzip.compress("\n".join(sentences(9000)).encode(), mtime=0)[:-4000],
            r"(?s)a.txt.gz: .*cut off.*again",
        ),
        ("a.txt.zst", pa.compress("\n".join(sentences(900)).encode(), "zstd", asbytes=True)[:-400], "cut off"),
        ("a.parquet", "text\na\n", "not a whole Parquet file"),
        ("a.xlsx", "PK", "does not read .xlsx"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_a_file_that_cannot_be_read_is_refused_even_when_bad_rows_are_skipped(project, name, content, message):
    with pytest.raises(PrepadError, match=message):
        read(project, name, content, on_bad_row="skip")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "gb18030"])
def test_other_encodings_are_read_when_named(project, encoding):
    assert read(project, "a.csv", "text\ncafé\n".encode(encoding), read={"encoding": encoding}) == ["café"]


@pytest.mark.parametrize(
    ("name", "start"), [("a.txt.gz", b""), ("a.json.gz", b'[{"text": "'), ("a.csv.gz", b'text\n"')]
)
def test_an_archive_of_one_endless_record_is_refused_in_bounded_memory(project, name, start):
    bomb = gzip.compress(start) + gzip.compress(b"a" * (32 << 20)) * 300
    tracemalloc.start()
    with pytest.raises(PrepadError, match="over the limit of 64 MB"):
        read(project, name, bomb)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400e6


def test_nesting_up_to_the_stated_limit_is_read(project):
    record = '{"text": "a", "x": ' + "[" * 499 + "]" * 499 + "}"
    assert read(project, "a.jsonl", record) == read(project, "a.json", f"[{record}]") == ["a"]


def test_aligned_files_stay_aligned_and_must_be_of_one_length(project, small_blocks):
    source, target = sentences(200, 1), sentences(200, 2, 5)
    source[3] = target[7] = ""
    files = {
        "source": project.write("a.en", source),
        "target": project.write("a.de.gz", gzip.compress("\n".join(target).encode())),
    }
    fields = {"source": {"type": "text"}, "target": {"type": "text"}}
    project.build(files, fields)
    assert list(zip(project.texts("source"), project.texts("target"), strict=True)) == [
        p for p in zip(source, target, strict=True) if all(p)
    ]
    assert project.rejects() == [(4, "source has no tokens"), (8, "target has no tokens")]
    with pytest.raises(PrepadError, match=r"a\.en has 10 lines, and b\.de has 9 lines"):
        project.build({"source": project.write("a.en", ["x"] * 10), "target": project.write("b.de", ["y"] * 9)}, fields)


def test_text_by_paragraph_and_by_file(project, small_blocks):
    content = "\n" + "a\r\nb\n \n\nc\n\n" * 100
    assert read(project, "a.txt", content, read={"unit": "paragraph"}) == ["a\nb", "c"] * 100
    assert lines(project)[:3] == [2, 6, 8]
    assert read(project, "a.txt", "a\r\n\r\nb\r\n", read={"unit": "file"}) == ["a\n\nb"]


def test_nested_records_see_the_nearest_ancestor_key_wherever_it_stands(project):
    inner = [
        {"qas": [{"q": {"t": ["1"]}}, {"q": {"t": ["2"]}, "title": "own"}]},
        {"title": "near", "qas": [{"q": {"t": ["3"]}}]},
    ]
    document = json.dumps({"data": [{"paragraphs": inner, "title": "far"}]}, indent=1)
    fields = {"text": CHARACTERS["text"] | {"template": "{title} {q.t.0}"}}
    assert read(project, "a.json", document, fields, read={"records": "data.paragraphs.qas"}) == [
        "far 1",
        "own 2",
        "near 3",
    ]
    with pytest.raises(PrepadError, match="Did you mean 'paragraphs'"):
        read(project, "a.json", document, fields, read={"records": "data.paragraph.qas"})


def test_folders_and_globs_are_read_in_order_and_each_file_once(project):
    for name in ("c/b.txt", "c/a/x.txt", "c/.hidden", "c/README.md"):
        project.write(name, name)
    project.build(["c", "c/*.txt"])
    assert project.texts() == ["c/a/x.txt", "c/b.txt"]
    for missing in ("c/*.csv", "nowhere.txt"):
        with pytest.raises(PrepadError, match="no such file, or nothing matches"):
            project.build(missing)


def as_table(rows, delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("text", "label"), *rows])
    return file.getvalue().encode()


def as_parquet(rows):
    file = io.BytesIO()
    parquet.write_table(
        pa.Table.from_pylist([{"text": text, "label": label} for text, label in rows]), file, row_group_size=40
    )
    return file.getvalue()


WRITERS = {
    "csv": lambda rows: as_table(rows, ","),
    "tsv": lambda rows: as_table(rows, "\t"),
    "jsonl": lambda rows: "\n".join(json.dumps({"text": text, "label": label}) for text, label in rows).encode(),
    "json": lambda rows: json.dumps(
        [{"label": label, "text": text} for text, label in rows], indent=1, ensure_ascii=False
    ).encode(),
    "parquet": as_parquet,
}
PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", WRITERS)
def test_random_rows_come_back_from_every_format(project, small_blocks, kind, seed):
    rng = random.Random(seed)
    pieces = [*'ab ,;\t"""\n\\{}[]é中😀\u2028', "\r\n"]
    rows = [
        ('x"', 0),
        *(("".join(rng.choices(pieces, k=rng.randint(0, 30))) + "x", rng.randrange(3)) for _ in range(150)),
    ]
    ending = "" if kind == "parquet" else list(PACKERS)[seed]
    project.build(
        project.write(f"a.{kind}{ending}", PACKERS[ending](WRITERS[kind](rows))), LABELLED, threads=1 + seed % 3
    )
    assert list(zip(project.texts(), project.column("label"), strict=True)) == rows
    if kind in ("csv", "tsv"):
        assert lines(project) == [2 + row + sum(text.count("\n") for text, _ in rows[:row]) for row in range(len(rows))]


@pytest.mark.parametrize("seed", range(3))
def test_random_sentences_come_back_from_text_and_conll(project, small_blocks, seed):
    texts = sentences(100, seed)
    assert read(project, "a.txt", texts) == texts
    conll = "".join("".join(word + " \t"[seed % 2] + "O\n" for word in text.split()) + "\t\n" for text in texts)
    assert read(project, "a.conll", conll, {"text": CHARACTERS["text"] | {"column": "words"}}) == texts


def test_a_file_cut_into_ranges_loses_no_row_and_keeps_its_line_numbers(project, monkeypatch):
    monkeypatch.setattr("pipeline.sources.partition.CUT_FROM", 100)
    monkeypatch.setattr("pipeline.sources.partition.RANGE_BYTES", 150)
    texts = [*sentences(60, longest=8), "long " * 200 + "end", *sentences(20, 1)]
    records = [json.dumps({"text": text}) for text in texts]
    assert read(project, "a.jsonl", records) == texts
    assert lines(project) == list(range(1, 82))
    with pytest.raises(PrepadError, match="line 71: not valid JSON"):
        read(project, "a.jsonl", [*records[:70], "{", *records[70:]])
    read(project, "a.jsonl", [*records[:70], "{", *records[70:]], on_bad_row="skip", holdout={"valid": 0.3})
    assert [line for line, _ in project.rejects()] == [71]


def test_csv_spectrum(corpora):
    paths = sorted((corpora / "csv_spectrum" / "csvs").glob("*.csv"))
    assert paths
    for path in paths:
        files = Files(str(path), Read())
        columns = sample_of(files, files.pieces()).columns
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        assert rows == json.loads((corpora / "csv_spectrum" / "json" / f"{path.stem}.json").read_bytes()), path.name


USUAL_VALUES = "a b", 7, ["a", "b"], [3, 0]
ODD_VALUES = "", "7", -100, 2**63, 1.0, 1.5, True, None, [], [None, "b"], [1, None], [1, "b"], [1.0, 2], [[1], [2]], {}


@pytest.mark.parametrize("kind", ["text", "label", "multilabel", "number", "string", "tags", "tokens", "document"])
def test_json_lines_give_the_same_whether_arrow_or_python_parses_them(project, small_blocks, kind):
    rng = random.Random(kind)
    own = {"type": kind, "optional": True} | {"tags": {"of": "text"}, "tokens": {"pad_value": 0}}.get(kind, {})

    def outcome(records, layout):
        content = [layout.format(json.dumps(record)) for record in records]
        try:
            project.build(project.write("a.jsonl", content), {"text": {"type": "text"}, "x": own}, on_bad_row="skip")
        except InputError as error:
            return str(error)
        return str([dict(batch) for batch in project.loader(shuffle=False)]), project.rejects()

    built = 0
    for usual in USUAL_VALUES:
        values = [usual] * 60 + list(ODD_VALUES)
        records = [{"text": "c d", "x": value} for value in [usual] * 30 + rng.sample(values, len(values))]
        found = outcome(records, "{} ")
        assert found == outcome(records, " {}")  # Arrow gets no indented line.
        built += not isinstance(found, str)
    assert built


def test_every_valid_json_value_is_accepted_in_an_unused_key(project, corpora):
    values = [path.read_bytes() for path in sorted((corpora / "jsontestsuite_y").rglob("y_*.json"))]
    records = [b'{"unused": %s, "text": "a"}' % value for value in values]
    assert len(read(project, "a.json", b"[" + b",".join(records) + b"]")) == len(values) > 90
    assert len(read(project, "a.jsonl", b"\n".join(record.replace(b"\n", b" ") for record in records))) == len(values)


@pytest.mark.parametrize("name", ["a.json", "a.csv.gz", "a.parquet"])
def test_slow_work_on_a_file_that_cannot_be_cut_is_still_shared_among_jobs(project, small_blocks, monkeypatch, name):
    monkeypatch.setattr("pipeline.sources.partition.CUT_FROM", 100)
    monkeypatch.setattr("pipeline.sources.partition.RANGE_BYTES", 1000)
    rows, (_, kind, *packed) = [(text, 0) for text in sentences(300)], name.split(".")
    project.write("hook.py", "def keep(records):\n    return records")
    project.write(name, (gzip.compress if packed else bytes)(WRITERS[kind](rows)))
    assert project.build(name, LABELLED, transform="hook.py:keep").count("tokens") == 8
    assert project.texts() == sentences(300) and lines(project) == sorted(set(lines(project)))


def test_one_file_may_be_aligned_with_several(project):
    en, de, fr = (project.write(f"t.{name}", [name]) for name in ("en", "de", "fr"))
    project.build({"a": [en, en, de], "b": [de, fr, fr]}, {"a": {"type": "text"}, "b": {"type": "text"}})
    assert (project.texts("a"), project.texts("b")) == (["en", "en", "de"], ["de", "fr", "fr"])


@pytest.mark.parametrize("quote", ['"', "'", None])
def test_scanning_a_table_at_once_finds_what_scanning_it_by_record_does(quote):
    rng, cells = random.Random(0), ["a", "", " ", '""', '"a,\n""b"', "'c'", '"\r\n"', "\t", '"""d"', 'e"', '"f"g', "\r"]
    taken = 0
    for _ in range(3000):
        width, trailing = rng.randint(1, 3), rng.random() < 0.2
        rows = [rng.choices(cells[: rng.choice([9, 9, 12])], k=width + (rng.random() < 0.05)) for _ in range(3)]
        data = "".join(",".join(row) + rng.choice(["\n", "\r\n"]) for row in rows).encode()
        scanner, plain = (table._Scanner(",", width, quote, 0, trailing) for _ in range(2))
        plain._plain_records = lambda data: table._Scan()
        assert scanner.scan(data, last=True) == plain.scan(data, last=True), data
        taken += scanner._plain_records(data).end > 0
    assert taken > 300
