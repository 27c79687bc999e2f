import os
from pathlib import Path

import pytest

from tests.project import Project

os.environ["TOKENIZERS_PARALLELISM"] = "false"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)


@pytest.fixture(scope="session")
def corpora():
    if not os.environ.get("PREPAD_CORPORA"):
        pytest.skip("PREPAD_CORPORA is not set")
    return Path(os.environ["PREPAD_CORPORA"])


@pytest.fixture(scope="session")
def hub():
    """The path of a hub model's tokenizer.json, with its config beside it."""
    from huggingface_hub import errors, hf_hub_download

    def fetch(name):
        try:
            path = hf_hub_download(name, "tokenizer.json")
            hf_hub_download(name, "tokenizer_config.json")
        except errors.LocalEntryNotFoundError:
            pytest.skip("the Hugging Face hub cannot be reached")
        return path

    return fetch
