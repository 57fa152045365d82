"""Whose code is running: the project's, a test's, the reference's, or a compiler's trial."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Literal

from pytest_kernelpro.model import Location

Role = Literal["project", "test", "other"]

_OWN_FOLDER = Path(__file__).parents[1]
_TEST_PATH = re.compile(r"(^|/)(tests?|testing)/|(^|/)(test_[^/]*|[^/]*_test|conftest|_?testing|testing_utils)\.py$")
_TRIAL = re.compile(r"/torch/_(inductor/(runtime/benchmarking|compile_fx|select_algorithm)|dynamo/convert_frame)\.py$")
_INDUCTOR_TUNING = ("autotune_to_one_config", "coordinate_descent_tuning", "precompile")


@dataclass(frozen=True)
class Caller:
    in_reference: bool = False
    in_trial: bool = False
    in_inductor: bool = False
    # The outermost frame of the project's own code: the function that the test called.
    entry: FrameType | None = None
    location: Location | None = None


def code_of(function: Callable[..., Any] | None) -> CodeType | None:
    """The Python code behind a function, method, partial, module, decorated or compiled function, or Triton kernel."""
    target: Any = function
    for _ in range(20):
        if isinstance(target, functools.partial):
            target = target.func
        elif inspect.ismethod(target):
            is_autograd = target.__name__ == "apply" and isinstance(target.__self__, type)
            target = getattr(target.__self__, "forward", None) if is_autograd else target.__func__
        elif hasattr(target, "__wrapped__"):
            target = target.__wrapped__
        elif inspect.isfunction(target):
            return target.__code__
        elif inner := next((name for name in ("_orig_mod", "forward", "fn") if hasattr(target, name)), None):
            target = getattr(target, inner)
        elif callable(target) and inspect.isfunction(type(target).__call__):
            target = type(target).__call__
        else:
            break
    return None


class Project:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._relative: dict[str, str | None] = {}
        self._roles: dict[str, Role] = {}
        self._imported_as = functools.cache(self._search_modules)

    def relative(self, path: str | Path) -> str | None:
        """The path from the project's root, or None for a file that is not the project's."""
        key = str(path)
        if key not in self._relative:
            full = Path(path).resolve()
            inside = full.is_relative_to(self.root) and not full.is_relative_to(_OWN_FOLDER) and not key.startswith("<")
            name = full.relative_to(self.root).as_posix() if inside else None
            self._relative[key] = None if name is None or "site-packages/" in name else name
        return self._relative[key]

    def role(self, path: str) -> Role:
        if path not in self._roles:
            name = self.relative(path)
            self._roles[path] = "other" if name is None else "test" if _TEST_PATH.search(name) else "project"
        return self._roles[path]

    def caller(self, reference: CodeType | None) -> Caller:
        in_reference = in_trial = in_inductor = False
        entry, location = None, None
        # torch.compile runs a rewritten copy of the code, which keeps its file and name.
        reference_id = reference and (reference.co_filename, reference.co_name)
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code.co_name != "pytest_pyfunc_call":
            file, name = frame.f_code.co_filename, frame.f_code.co_name
            role = self.role(file)
            if role != "other":
                location = location or Location(file, frame.f_lineno)
                entry = frame if role == "project" else entry
            elif "/torch/_" in file:
                in_inductor |= "/_inductor/runtime/" in file
                in_trial |= bool(_TRIAL.search(file)) or name in _INDUCTOR_TUNING
            in_reference |= (file, name) == reference_id
            frame = frame.f_back
        return Caller(in_reference, in_trial, in_inductor, entry, location)

    def _search_modules(self, name: str) -> Path | None:
        """The project's only loaded file of that name."""
        files = {inspect.getattr_static(module, "__file__", None) for module in list(sys.modules.values())}
        own = [file for file in files if isinstance(file, str) and file.endswith(f"/{name}") and self.relative(file)]
        return Path(own[0]) if len(own) == 1 else None

    def localise(self, location: Location | None, likely_file: str = "") -> Location | None:
        """With a path from the root, and the line's text.

        A compiler's cache can hand back code that was built from an identical file elsewhere, hence `likely_file`.
        """
        if location is None:
            return None
        path = Path(likely_file if Path(likely_file).name == Path(location.path).name else location.path)
        if path.suffix == ".py" and not path.exists():
            path = self._imported_as(path.name) or path
        try:
            text = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")[location.line - 1].strip()
        except (OSError, IndexError):
            text = ""
        # Generated code and headers lie in folders that mean nothing on another machine.
        return Location(self.relative(path) or path.name, location.line, text[:200])
