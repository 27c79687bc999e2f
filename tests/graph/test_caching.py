"""A build redoes exactly what changed."""

import os
import re
import shutil

import pytest
import yaml

from pipeline import PrepadError, ShardLoader
from pipeline.files import Lock
from pipeline.graph.planning import STAGES
from pipeline.sources import inputs
from tests.project import GPT2, REPOSITORY, as_lists, pretrained, sentences

BATCHING = ["plans", "shards", "published"]
LARGE = "\n".join(sentences(40_000)) + "\n"
assert len(LARGE) > 2_000_000


@pytest.fixture
def built(project):
    project.build(project.write("train.txt", LARGE), batching={"max_frames": 16384})
    return project


def test_an_unchanged_build_has_no_job_and_reads_no_raw_file(built, monkeypatch):
    monkeypatch.setattr(inputs, "checksum", lambda path: pytest.fail(f"{path} was read"))
    assert built.build() == []
    assert "up to date" in built.cli("why")


def test_changing_max_frames_or_the_format_does_not_tokenize_again_and_going_back_redoes_nothing(built):
    first = built.manifest
    built.configure(batching={"max_frames": 8192})
    assert built.cli("why", "--json")["data"] == {
        "jobs": {stage: [1, 1] for stage in BATCHING},
        "causes": ["batching.max_frames changed from 16384 to 8192"],
    }
    assert built.build() == BATCHING
    assert built.build(batching={"max_frames": 8192}, shards={"format": "pt"}) == BATCHING[1:]
    assert built.build(fields={"text": {"type": "text", "pad_side": "left"}}, batching={"max_frames": 8192}) == BATCHING
    assert built.build(batching={"max_frames": 16384}) == ["published"] and built.manifest == first


def test_one_changed_byte_is_noticed_though_size_and_mtime_are_the_same(built):
    status = os.stat("train.txt")
    with open("train.txt", "r+b") as file:
        file.seek(1_500_000)
        file.write(b"Q")
    os.utime("train.txt", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "train.txt changed" in built.cli("why")
    assert "tokens" in built.build() and any("Q" in token for token in built.tokenizer().get_vocab())


def test_touching_or_moving_a_file_tokenizes_nothing(built):
    os.utime("train.txt")
    assert built.build() == []
    os.rename("train.txt", "moved.txt")
    built.configure("moved.txt", batching={"max_frames": 16384})
    assert "train.txt moved to moved.txt" in built.cli("why")
    assert built.build() == ["published"] and built.loader().origins([0]) == [("moved.txt", 1)]


def test_swapping_two_entries_of_a_tokenizer_file_tokenizes_again(project, hub):
    original = open(hub(GPT2), "rb").read()  # noqa: SIM115
    project.write("train.txt", "AB\nA\n" + LARGE)
    project.build(fields={"text": {"type": "text", "tokenizer": pretrained(project.write("t.json", original))}})
    swapped = original.replace(b'"A":32,"B":33', b'"A":33,"B":32').replace(b'"A": 32, "B": 33', b'"A": 33, "B": 32')
    assert swapped != original and len(swapped) == len(original) > 1_000_000
    project.write("t.json", swapped)
    assert "the tokenizer file t.json changed" in project.cli("why")
    assert "tokens" in project.build() and project.column("text_ids")[1] == [33]


def test_a_change_in_a_hook_s_source_rebuilds(project):
    hook = "def clean(rs):\n    return [r | {'text': r['text'].lower()} for r in rs if r['text'] != 'drop']\n"
    project.write("hook.py", hook)
    project.build(
        project.write("train.txt", "Ab\ndrop\n" + LARGE), transform="hook.py:clean", batching={"max_frames": 16384}
    )
    assert "ab" in project.tokenizer().get_vocab() and project.rejects() == [(2, "the transform filtered it out")]
    project.write("hook.py", hook.replace("lower", "upper"))
    assert "the transform hook.py changed" in project.cli("why")
    project.build()
    assert "AB" in project.tokenizer().get_vocab()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", r"hook\.py, line 2: this raised ZeroDivisionError"),
        ("return (", r"hook\.py, line 2: .*SyntaxError"),
        ("pass", "must return a list"),
        ("return [{'text': 'x'}]", "cannot be traced"),
        ("return [{'txt': 'x'}, None]", r"a\.csv, line 2: after hook\.py:f, there is no column 'text'"),
    ],
)
def test_a_faulty_hook_is_named(project, body, message):
    project.write("hook.py", f"def f(records):\n    {body}\n")
    with pytest.raises(PrepadError, match=message):
        project.build(project.write("a.csv", "a,b\n1,2\n3,4\n"), transform="hook.py:f")


def test_a_hook_can_make_new_columns(project):
    project.write(
        "hook.py", "def f(records):\n    return [{'text': r['a'] + r['b']} if r['a'] == '3' else None for r in records]"
    )
    project.build(project.write("a.csv", "a;b\n1;2\n3;4\n"), transform="hook.py:f")
    assert project.texts() == ["34"] and project.loader().origins([0]) == [("a.csv", 3)]


def test_one_file_among_many_is_tokenized_alone(project, hub, monkeypatch):
    monkeypatch.setattr("pipeline.sources.partition.GROUP_BYTES", 20_000)
    for number in range(200):
        project.write(f"c/{number:03}.csv", ["text,y", *(f"{text},b" for text in sentences(15, number))])
    fields = {"text": {"type": "text", "tokenizer": pretrained(hub(GPT2))}, "y": {"type": "label"}}
    assert 4 < project.build("c", fields).count("tokens") < 25
    project.write("c/100a.csv", "text,y\nnew,a\n")
    assert project.build().count("tokens") == 1
    project.write("c/100a.csv", "text,y\nedited,a\n")
    assert project.build().count("tokens") == 1
    assert project.column("y") == [1] * 1515 + [0] + [1] * 1485


def test_two_datasets_share_their_tokens(project):
    project.write("train.txt", sentences(50))
    datasets = {"data": project.settings(), "other": project.settings(batching={"batch_size": 4}, cache="none")}
    project.write("config.yaml", yaml.safe_dump({"datasets": datasets}))
    assert project.build().count("tokens") == 1
    assert project.build() == []


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, os.path.getsize(path) // 2)])
def test_any_deleted_or_truncated_artifact_is_made_again(project, damage):
    project.build(project.write("train.txt", ["", *sentences(50)]))

    def everything():
        paths = (
            path
            for path in (project.root / "results").rglob("*")
            if path.is_file() and path.name != "digests.json" and path.suffix != ".log"
        )
        return {path: path.read_bytes() for path in paths if path.stat().st_size}

    before = everything()
    for path in before:
        damage(path)
        stages = project.build()
        assert everything() == before and len(stages) <= 2, path


def test_prune_removes_only_what_no_dataset_or_loader_needs(project):
    project.build(project.write("train.txt", sentences(50)))
    running = project.loader(shuffle=False)
    expected = as_lists(project.loader(shuffle=False))
    project.build(project.write("train.txt", sentences(60, 1)))
    mine = [
        project.write(name, "mine")
        for name in ("results/notes.txt", "results/data/shards/keep/x", "results/other/shards/" + "a" * 20)
    ]
    project.cli("prune")
    assert as_lists(running) == expected
    del running
    listed = project.cli("prune", "--dry-run", "--json")["paths"]
    assert any("shards" in path for path in listed) and all(map(os.path.exists, listed))
    with Lock(project.root / "results/.prepad/lock"):
        assert "A build is running" in project.cli("prune", status=1)
    project.cli("prune")
    assert not any(map(os.path.exists, listed)) and all(map(os.path.exists, mine))
    assert project.build() == [] and project.cli("verify", "data", "--json")["ok"]


def test_the_summary_says_when_much_can_be_pruned(built, monkeypatch):
    monkeypatch.setattr("pipeline.graph.build.WORTH_PRUNING", 1_000_000)
    assert "prune" not in built.summary
    built.build(batching={"max_frames": 4096})
    assert "prepad prune" in built.summary


@pytest.mark.parametrize("lazy", ["none", "process"])
def test_a_copy_of_the_dataset_s_folder_loads_anywhere(project, tmp_path_factory, lazy):
    project.build(project.write("train.txt", sentences(50)), lazy=lazy)
    expected = as_lists(project.loader())
    copy = shutil.copytree(project.dataset, tmp_path_factory.mktemp("elsewhere") / "renamed")
    shutil.rmtree("results")
    assert as_lists(ShardLoader(copy)) == expected


def test_another_shard_size_or_format_keeps_the_plan_and_a_loader_s_state(built):
    loader = built.loader(seed=1)
    next(batches := iter(loader))
    state, rest = loader.state_dict(), as_lists(batches)
    for shards in ({"size_mb": 0.1}, {"format": "pt"}):
        assert built.build(batching={"max_frames": 16384}, shards=shards) == BATCHING[1:]
        (loader := built.loader()).load_state_dict(state)
        assert as_lists(loader) == rest and (len(loader.manifest.splits["train"].shards) > 1) == ("size_mb" in shards)


def test_a_state_survives_an_upgrade_that_gives_the_same_batches_and_refuses_other_data(built, monkeypatch):
    state = built.loader().state_dict()
    for stage in STAGES:
        monkeypatch.setattr(stage, "version", 99)
    monkeypatch.setattr("pipeline.sources.partition.CUT_FROM", 1000)
    assert built.build().count("tokens") == 2
    built.loader().load_state_dict(state)
    built.write("train.txt", LARGE.replace("w1 ", "w2 ", 1))
    built.build()
    with pytest.raises(PrepadError, match="This state is not of split"):
        built.loader().load_state_dict(state)


def test_a_release_that_adds_options_voids_no_cache_and_no_state(project):
    project.build(project.write("train.txt", sentences(50)), holdout={"valid": 0.2})
    state = project.loader().state_dict()
    package = shutil.copytree(REPOSITORY / "pipeline", project.root / "next" / "pipeline")
    anchors = {
        "config/model.py": "format|sort|holdout_seed",
        "fields/text.py": "ctc",
        "tokenization/settings.py": "blank",
    }
    for name, keys in anchors.items():
        source, count = re.subn(
            rf"(?m)^( +)({keys}): Annotated", r"\1new_\2: int = 1000\n\g<0>", (package / name).read_text()
        )
        assert count and (package / name).write_text(source)
    output = project.snakemake(env={"PYTHONPATH": str(package.parent)})
    assert re.findall(r"\(Rule: (?!all)(\w+)\)", output) == ["published"]
    assert project.manifest["config"]["batching"]["new_sort"] == 1000
    project.loader().load_state_dict(state)


def test_a_repair_keeps_classes_that_look_like_numbers(project):
    project.write("a.csv", "text,y\na,1e3\nb,12e4\n")
    fields = "{text: {type: text}, y: {type: label, classes: ['1e3', '12e4']}}"
    project.write(
        "config.yaml",
        f"datasets: {{data: {{splits: {{train: a.csv}}, fields: {fields}, batching: {{batch_size: 2}}}}}}",
    )
    project.build()
    before = project.stored_bytes()
    next(project.dataset.glob("shards/*/*.arrow")).write_bytes(b"damaged")
    assert "Repaired" in project.cli("verify", "data", "--repair") and project.stored_bytes() == before
