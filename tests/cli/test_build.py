"""What `prepad build` prints, and the arguments that it takes."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
import yaml

from pipeline import ShardLoader
from tests.project import REPOSITORY, sentences


def test_it_prints_the_summary_alone_unless_it_is_verbose(project):
    project.configure(project.write("train.txt", sentences(50)))
    for _ in ("built", "up to date"):
        lines = project.prepad("build").splitlines()
        assert (
            len(lines) == 3 and lines[0].startswith("data: results/data/") and lines[2].split()[:2] == ["train", "50"]
        )
    project.write("train.txt", ["a"])
    assert "data: tokens of train" in project.prepad("build", "--dry-run")
    output = project.prepad("build", "--verbose")
    assert "Finished jobid" in output and output.splitlines()[-1].split()[0] == "train"


def test_a_terminal_shows_progress_within_a_job_and_then_the_summary(project):
    project.write("hook.py", "import time\ndef f(rows):\n    time.sleep(0.5)\n    return rows")
    project.configure(project.write("a.csv", ["text,unused", *["a," + "b" * 15_000] * 1000]), transform="hook.py:f")
    controller, terminal = pty.openpty()
    build = subprocess.Popen([sys.executable, "-m", "pipeline.cli", "build"], stdout=terminal, stderr=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError):  # Reading fails once the other side has closed.
        while chunk := os.read(controller, 4096):
            shown += chunk
    assert build.wait() == 0 and shown.count(b"\n") == 3
    assert len(set(re.findall(rb"(\d+)%\|[^\r]*data: tokens", shown))) > 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Error: a.jsonl, line 2: not valid JSON"),
        (["--only", "dta"], "there is no dataset 'dta'. Did you mean 'data'"),
        (["missing.yaml"], "missing.yaml: No such file"),
        (["--corse", "2"], "unrecognized arguments: --corse"),
    ],
)
def test_a_failure_prints_its_message_once(project, arguments, message):
    project.configure(project.write("a.jsonl", ['{"text": "a"}', "{"]))
    output = project.prepad("build", *arguments, status=2 if "--corse" in arguments else 1)
    assert output.count(message) == 1 and len(output.splitlines()) <= 15 and "CalledProcessError" not in output


def test_only_builds_one_dataset_and_needs_no_file_of_the_others(project):
    datasets = {"data": project.settings(project.write("train.txt", ["a"])), "other": project.settings("missing.txt")}
    project.write("mine.yaml", yaml.safe_dump({"datasets": datasets}))
    project.prepad("build", "--only", "data", "--cores", 1, "mine.yaml")
    assert sorted(os.listdir("results")) == [".prepad", "data"]


def test_a_profile_is_not_taken_for_the_config_and_only_prepad_parses_that(project):
    project.write("a.csv", "text,y\na,=\nb,<\n")
    project.write("prof.yaml", (REPOSITORY / "profiles/default/profile.yaml").read_text() + "cores: 1\n")
    fields = "{text: {type: text}, y: {type: label, classes: [<, =, '>']}}"
    project.write(
        "config.yaml",
        f"datasets: {{data: {{splits: {{train: a.csv}}, fields: {fields}, batching: {{batch_size: 2}}}}}}",
    )
    project.prepad("build", "--workflow-profile", "prof.yaml")
    assert project.column("y") == [1, 0] and "Nothing to be done" in project.snakemake()


@pytest.mark.parametrize("content", ['{"x": "a.npy"}\n', '[{"format_version": 1}]'])
def test_a_manifest_that_prepad_did_not_write_is_never_replaced(project, content):
    project.write("data/speech/manifest.json", content)
    dataset = project.settings("data/speech/manifest.json", {"x": {"type": "array"}})
    project.write("config.yaml", yaml.safe_dump({"datasets": {"speech": dataset}, "results": "data"}))
    assert "data/speech/manifest.json is not a file that prepad wrote" in project.prepad("build", status=1)
    assert os.listdir("data") == ["speech"] and (project.root / "data/speech/manifest.json").read_text() == content


def test_a_hook_on_a_manifest_of_files_runs_in_a_job_and_the_files_that_it_names_are_inputs(project):
    hook = "import os\ndef f(rows):\n    open('pids', 'a').write(f'{os.getpid()} ')\n"
    project.write("hook.py", hook + "    return [{'x': row['id'] + '.npy'} for row in rows]")
    np.save("a.npy", np.ones(3))
    project.configure(project.write("m.csv", "id\na\n"), {"x": {"type": "array"}}, transform="hook.py:f")
    assert "data: listings of train" in project.snakemake("--dry-run") and "listings: 1 of 1" in project.cli("why")
    assert not os.path.exists("pids")
    build = subprocess.Popen(project.command(), stderr=subprocess.DEVNULL)
    assert build.wait() == 0 and str(build.pid) not in (project.root / "pids").read_text().split()
    assert project.column("x_lengths") == [3] and "Nothing to be done" in project.snakemake()
    np.save("a.npy", np.ones(4))
    assert project.build()[0] == "tokens" and next(iter(ShardLoader("results/data"))).x_lengths.tolist() == [4]
    project.write("m.csv", "id\na\na\n")
    assert project.build()[0] == "listings" and project.column("x_lengths") == [4, 4] and project.cli("prune")
    assert len(os.listdir("results/.prepad/listings")) == 1 and project.build() == []
