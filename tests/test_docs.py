"""The docs' snippets run, and their tables are those of the model and of the measured results."""

import re
import shlex
import shutil

import pytest
import torch
import yaml
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import page
from examples.classifier import Classifier
from tests import config_reference
from tests.project import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
TUTORIAL = REPOSITORY / "docs" / "tutorial.md"


def blocks(path, language):
    return re.findall(rf"```{language}\n(.*?)```", path.read_text(), re.DOTALL)


@pytest.fixture
def demo(project):
    shutil.copytree(REPOSITORY / "data", "data")
    shutil.copy(REPOSITORY / "config.yaml", ".")
    project.build()
    return project


def test_the_config_reference_is_the_model_s():
    assert config_reference.PAGE.read_text() == config_reference.page(), "run: python -m tests.config_reference"


def test_figures_are_the_recorded_ones():
    drawn = page.tables(page.read())
    assert all(path.read_text() == page.filled(path.read_text(), drawn) for path in PAGES)


def test_links_lead_somewhere():
    for path in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", path.read_text()):
            assert (path.parent / target).exists(), (path.name, target)
            headings = re.findall(r"^#+ (.*)", (path.parent / target).read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings], (
                path.name,
                anchor,
            )


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "path", [path for path in PAGES if blocks(path, "python") and path != TUTORIAL], ids=lambda path: path.name
)
def test_python_snippets_run(demo, path):
    small = LlamaConfig(vocab_size=99, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    given = {"model": Classifier(200, 3), "language_model": LlamaForCausalLM(small), "device": "cpu"}
    names = given | {"cross_entropy": torch.nn.functional.cross_entropy}
    for block in blocks(path, "python"):
        exec(block, names)
    assert names.keys() & {"loss", "ids", "keep_english"}


def test_the_tutorial_ends_in_a_model_that_has_learned(project, hub):
    hub("sentence-transformers/all-MiniLM-L6-v2")
    shutil.copytree(REPOSITORY / "data", "data")
    for line in "".join(blocks(TUTORIAL, "sh")).splitlines():
        project.prepad(*shlex.split(line)[1:])
    exec("\n".join(blocks(TUTORIAL, "python")), names := {})
    assert names["accuracy"] > 0.8 and names["answer"] == "tickets"


def test_commands_and_the_readme_s_config_run(demo):
    for line in blocks(REPOSITORY / "docs" / "commands.md", "sh")[0].splitlines():
        assert demo.cli(*shlex.split(line)[1:])
    (config,) = blocks(REPOSITORY / "README.md", "yaml")
    demo.write("config.yaml", config)
    demo.build()
    assert demo.cli("info", *yaml.safe_load(config)["datasets"], "--json")["splits"]["train"]["rows_kept"] == 24
