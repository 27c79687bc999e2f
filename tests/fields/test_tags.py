import pytest
from tokenizers import Tokenizer, normalizers, pre_tokenizers

from pipeline import PrepadError
from tests.project import BERT, ROBERTA, SMOL, T5, pretrained, sentences
from tests.tokenization.families import trained


def tag(project, rows, tokenizer, align="first", settings=None, **options):
    project.write("a.jsonl", [{"words": words, "tags": tags} for words, tags in rows])
    fields = {
        "words": {"type": "text", "tokenizer": tokenizer} | options,
        "tags": {"type": "tags", "of": "words", "align": align},
    }
    project.build("a.jsonl", fields, **settings or {})
    classes = dict(enumerate(project.manifest["fields"]["tags"]["classes"])) | {-100: None}
    return [
        [classes[number] for number in row]
        for row in project.column("tags", mask=None if align == "words" else "words_mask")
    ]


def test_a_word_in_two_pieces(project, hub):
    rows, bert = [(["Brightwater"], ["B-LOC"])], pretrained(hub(BERT))
    assert tag(project, rows, bert) == [[None, "B-LOC", None, None]]
    assert tag(project, rows, bert, "all") == [[None, "B-LOC", "I-LOC", None]]
    assert tag(project, rows, bert, "words") == [["B-LOC"]]
    assert [project.column(f"words_word_{key}") for key in ("starts", "ends", "lengths")] == [[[1]], [[3]], [1]]


def test_a_word_with_no_token_keeps_its_tag(project, hub):
    assert tag(project, [(["Ana", "\u200b", "left"], list("abc"))], pretrained(hub(BERT))) == [
        [None, "a", "b", "c", None]
    ]


@pytest.mark.parametrize("name", [ROBERTA, T5, SMOL, None])
def test_words_give_the_ids_of_the_joined_sentence(project, hub, name):
    path = hub(name) if name else trained(project.root / "t.json", normalizers.Prepend("▁"), pre_tokenizers.Metaspace())
    texts = ["Hello the Brightwater 's 12 ,", *sentences(30, longest=8)]
    rows = [(text.split(), text.split()) for text in texts]
    tags = tag(project, rows, pretrained(path))
    assert project.column("words_ids") == [Tokenizer.from_file(str(path)).encode(text).ids for text in texts]
    assert [list(filter(None, row)) for row in tags] == [words for words, _ in rows]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("overflow", ["truncate", "window"])
def test_ids_bounds_and_tags_are_cut_together(project, hub, overflow, side):
    rows = [(text.split(), text.split()) for text in sentences(40)]
    tags = tag(project, rows, pretrained(hub(BERT)), max_length=11, overflow=overflow, pad_side=side)
    if overflow == "window":
        assert [name for row in tags for name in row if name] == [word for words, _ in rows for word in words]
    tokenizer, classes = project.tokenizer("words"), project.manifest["fields"]["tags"]["classes"]
    for batch in project.loader():
        assert batch.words_ids.shape[1] <= 11 and batch.step_totals.tokens == batch.words_word_lengths.sum()
        for row, count in enumerate(batch.words_word_lengths):
            for start, end in zip(
                batch.words_word_starts[row, :count], batch.words_word_ends[row, :count], strict=True
            ):
                spelled, word = (
                    tokenizer.decode(batch.words_ids[row, start:end].tolist()),
                    classes[batch.tags[row, start]],
                )
                assert word == spelled or (overflow == "truncate" and spelled and word.startswith(spelled))


def test_a_tag_count_that_differs_is_a_bad_row(project):
    rows = [(["a", "b"], ["x"]), (["c"], ["y"])]
    with pytest.raises(PrepadError, match="line 1: tags has 1 tags for 2 words"):
        tag(project, rows, {"kind": "word"})
    assert tag(project, rows, {"kind": "word"}, settings={"on_bad_row": "skip"}) == [["y"]]


def test_conll_skips_document_marks_and_names_a_short_line(project):
    content = "-DOCSTART- -X- O\n\n# NN O\nb NN B\n\nc NN O\nd\n\ne NN O\n"
    fields = {"words": {"type": "text"}, "tags": {"type": "tags", "of": "words"}}
    with pytest.raises(PrepadError, match="line 7: this line has 1 columns"):
        project.build(project.write("a.conll", content), fields)
    project.build("a.conll", fields, on_bad_row="skip")
    assert project.texts("words") == ["# b", "e"] and project.column("tags", mask="words_mask") == [[1, 0], [1]]


@pytest.mark.parametrize("comma", [",", ""], ids=["python", "numpy"])
def test_lists_in_the_cells_of_a_table(project, comma):
    project.write("a.csv", f"""words,tags\n"['EU'{comma} 'rejects']","['B'{comma} 'O']"\n""")
    project.build("a.csv", {"words": {"type": "text"}, "tags": {"type": "tags", "of": "words"}})
    assert project.texts("words") == ["EU rejects"] and project.column("tags") == [[0, 1]]
