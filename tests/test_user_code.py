"""What a hook imports and opens is in its key, and is never stale."""

import pytest

from pipeline import PrepadError
from pipeline.user_code import UserCode

USE = "def f(rows):\n    return [{'text': word()} for _ in rows]\n"


@pytest.mark.parametrize(
    ("hook", "others", "helper"),
    [
        ("from helper import word\n", {}, "helper.py"),
        ("def word():\n    import helper\n    return helper.word()\n", {}, "helper.py"),
        ("from first import *\n", {"first.py": "from helper import word"}, "helper.py"),
        ("import lib.helper\nword = lib.helper.word\n", {}, "lib/helper.py"),
        ("from lib import helper as h\nword = h.word\n", {"lib/__init__.py": ""}, "lib/helper.py"),
        ("from lib import word\n", {"lib/__init__.py": "from .a.helper import word"}, "lib/a/helper.py"),
    ],
    ids=range(6),
)
def test_a_hook_imports_the_files_beside_it_and_they_are_in_the_key(project, hook, others, helper):
    for name, content in (others | {"hook.py": hook + USE, "unused.py": ""}).items():
        project.write(f"my hooks/{name}", content)
    project.configure(project.write("train.txt", ["a"]), transform="my hooks/hook.py:f")
    for word in ("one", "two"):
        project.write(f"my hooks/{helper}", f"def word():\n    return {word!r}")
        assert "tokens" in project.build() and project.texts() == [word]
    project.write("my hooks/unused.py", "# changed")
    assert project.build() == []


def test_the_data_files_that_a_setting_lists_are_in_the_key(project):
    project.write("hook.py", "def word():\n    return open('lists/a.txt').read()\n" + USE)
    project.configure(project.write("train.txt", ["a"]), transform="hook.py:f", transform_files=["lists/*.txt"])
    with pytest.raises(PrepadError, match=r"lists/\*\.txt: no such file"):
        project.build()
    for word in ("one", "two"):
        project.write("lists/a.txt", word)
        assert "tokens" in project.build() and project.texts() == [word]


def test_a_library_is_not_hidden_by_the_hook_s_name_or_by_a_folder_of_data(project):
    project.write("numpy/notes.py", "raise SystemExit")
    project.write("json.py", "raise SystemExit")
    project.write(
        "yaml.py",
        "import json, numpy, yaml\nfrom dataclasses import dataclass\n@dataclass\nclass A:\n    x: 'int'\n"
        "def f():\n    return yaml.safe_load(json.dumps(A(numpy.ndim([])).x))",
    )
    code = UserCode("yaml.py:f", project.root)
    assert code.files() == ["yaml.py"] and code.load()() == 1
