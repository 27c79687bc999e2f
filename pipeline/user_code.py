"""A user's own Python: a hook, or a class for one of the seams.

It is run from its source each time, outside Python's import system. A module that the process has imported before, or
a cached .pyc, could be older than the bytes in the cache key.
"""

import ast
import builtins
import sys
import traceback
from collections.abc import Collection
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.errors import ConfigError, InputError, suggestion


class UserCode:
    """What `file.py:name` or `module:name` refers to, with the files beside it that it imports."""

    def __init__(self, reference: str, root: Path) -> None:
        where, _, self.name = reference.rpartition(":")
        self._root, self._modules, self._only_package = root, dict[str, ModuleType](), None
        if not all(map(str.isidentifier, where.split("."))) or where.endswith(".py") or (root / where).is_file():
            self.path, self._home, self._main = Path(where), Path(where).parent, Path(where).stem
            return
        self._home, self._main, top = Path(), where, where.partition(".")[0]
        if not self._file_of(where) and top != "__main__" and (installed := find_spec(top)) and installed.origin:
            self._home = Path(installed.origin).parents[1 if installed.submodule_search_locations else 0]
            self._only_package = top
        if not (path := self._file_of(where)):
            raise ConfigError(f"there is no module {where}.\nPut {where.replace('.', '/')}.py here, or install it.")
        self.path = path

    def files(self) -> list[str]:
        """Its own file first, relative to the root."""
        found, names = {self.path: None}, [self._main]
        for name in names:
            path = self.path if name == self._main else self._file_of(name)
            imported = [name.rpartition(".")[0], *(self._imported_by(name, path) if path else ())]
            names += [each for each in dict.fromkeys(imported) if each not in names and self._is_local(each)]
            found |= {path: None} if path else {}
        return list(map(str, found))

    def load(self, base: type | None = None) -> Any:
        """Run the file, and return the function or, with `base`, the subclass that is named."""
        try:
            members = vars(self._module(self._main))
        except Exception as error:
            raise failure_in(self.files(), self._root, error) or InputError(f"{self.path}: {error}") from None
        if not callable(found := members.get(self.name)):
            names = [name for name, value in members.items() if callable(value)]
            raise ConfigError(f"{self.path} does not define {self.name!r}. {suggestion(self.name, names, 'It has')}")
        if base and not (isinstance(found, type) and issubclass(found, base)):
            raise ConfigError(f"{self.path}: {self.name} must be a subclass of {base.__name__}.")
        return found

    def _file_of(self, name: str) -> Path | None:
        stem = self._home.joinpath(*name.split("."))
        return next(
            (path for path in (stem / "__init__.py", Path(f"{stem}.py")) if (self._root / path).is_file()), None
        )

    def _is_local(self, name: str) -> bool:
        top = name.partition(".")[0]
        if top in ("", "pipeline", *sys.stdlib_module_names) or self._only_package not in (None, top):
            return False
        if self._file_of(top) == self.path != self._home / top / "__init__.py":
            return False  # A hook named after a library means the library.
        is_installed = not self._file_of(top) and (spec := find_spec(top)) and spec.origin
        return not is_installed and bool(
            self._file_of(name) or (self._root / self._home).joinpath(*name.split(".")).is_dir()
        )

    def _imported_by(self, name: str, path: Path) -> list[str]:
        names = []
        with suppress(OSError, SyntaxError, ValueError, ImportError):  # Running the file will report these.
            for node in ast.walk(ast.parse((self._root / path).read_bytes())):
                if isinstance(node, ast.Import):
                    names += [alias.name for alias in node.names]
                elif isinstance(node, ast.ImportFrom):
                    module = resolve_name("." * node.level + (node.module or ""), _package_of(name, path))
                    names += [module, *(f"{module}.{alias.name}" for alias in node.names)]
        return names

    def _module(self, name: str) -> ModuleType:
        parent, _, last = name.rpartition(".")
        holder = self._module(parent) if self._is_local(parent) else None
        if name not in self._modules:
            module = self._modules[name] = ModuleType(f"prepad_user_{name.replace('.', '_')}")
            sys.modules[module.__name__] = module  # Dataclasses and structs look their module up.
            if path := self.path if name == self._main else self._file_of(name):
                module.__file__, module.__package__ = str(self._root / path), _package_of(name, path)
                vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
                exec(
                    compile((self._root / path).read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module)
                )
            if holder:
                setattr(holder, last, module)
        return self._modules[name]

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        name = resolve_name("." * level + name, globals["__package__"]) if level else name
        if not self._is_local(name):
            return __import__(name, fromlist=fromlist)
        module = self._module(name)
        for member in fromlist or ():
            if not hasattr(module, member) and self._is_local(f"{name}.{member}"):
                self._module(f"{name}.{member}")
        return module if fromlist else self._module(name.partition(".")[0])


def _package_of(name: str, path: Path) -> str:
    return name if path.name == "__init__.py" else name.rpartition(".")[0]


def failure_in(files: Collection[str], root: Path, error: BaseException) -> InputError | None:
    """An error that names the line, if the exception came through one of the user's files."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    places += [(error.filename or "", error.lineno)] if isinstance(error, SyntaxError) else []
    names = {str(root / file): file for file in files}
    own = [f"{names[file]}, line {line}" for file, line in places if file in names]
    return InputError(f"{own[-1]}: this raised {type(error).__name__}: {error}") if own else None
