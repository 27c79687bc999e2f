import os
from pathlib import Path

import pytest

os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # The tests run side by side.


@pytest.fixture
def project(tmp_path, monkeypatch):
    from tests.project import Project  # It imports torch, which must see the settings above.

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
