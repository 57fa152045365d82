"""The frontend for PyTorch's CUDA extensions. With no GPU, a call of one is left out, and its whole file is gated."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch

from pytest_kernelpro import tools
from pytest_kernelpro.capture.frontends import extension_build
from pytest_kernelpro.capture.frontends.built_files import BuiltFiles
from pytest_kernelpro.capture.frontends.frontend import AbsentGpu, Sighting, Wanted
from pytest_kernelpro.capture.frontends.host_code import HostCode, state
from pytest_kernelpro.capture.tensors import leaves
from pytest_kernelpro.errors import NeedsGpu, NotChecked
from pytest_kernelpro.target import Target

# Each takes up to a second to read, and a line or two in the baseline.
MOST_KERNELS = 64
_CUDA_LIBRARY = re.compile(r"lib(c10_cuda|torch_cuda|cuda|cudart|cublas\w*)\.so")
_BINDING = re.compile(r'\.def\(\s*"(\w+)"\s*,\s*(?:torch::wrap_pybind_function\()?&?([\w:]*)')
_LIBRARY = re.compile(r"TORCH_LIBRARY(?:_FRAGMENT)?\(\s*(\w+)\s*,.*?\n?\}", re.DOTALL)
_SCHEMA = re.compile(r'\.def\(\s*((?:"[^"]*"\s*)+)')
_libraries: list[torch.library.Library] = []


@dataclasses.dataclass(frozen=True)
class _Extension:
    files: Sequence[Path]
    # Why it has no files.
    problem: str = ""


class Extensions(HostCode):
    title, origin, module, distribution = "CUDA extensions", "extension", "torch.utils.cpp_extension", ""

    def readiness(self) -> tuple[bool, str]:
        nvcc = tools.find("nvcc")
        return bool(nvcc), f"built by {nvcc}" if nvcc else "only those built already; install the CUDA toolkit for nvcc"

    def install(self, absent_gpu: AbsentGpu | None) -> None:
        super().install(absent_gpu)
        if absent_gpu:
            self._watch_imports()

    def find(self, wanted: Wanted) -> list[Sighting]:
        if not (files := [path for path in wanted.called if path not in wanted.files]):
            return []
        arches = [arch for arch in wanted.arches if Target(arch).vendor == "nvidia"]
        wanted.gaps += [f"a CUDA extension is not built for {arch}" for arch in wanted.arches if arch not in arches]
        found = BuiltFiles().find(dataclasses.replace(wanted, files=files, arches=arches)) if arches else []
        if (count := len({each.symbol for each in found})) > MOST_KERNELS and not wanted.globs:
            wanted.gaps.append(f"{wanted.shown(files[0])} has {count} kernels; name this test's with kernels=")
            return []
        return [dataclasses.replace(each, origin="extension") for each in found]

    def patch(self) -> None:
        from torch.utils import cpp_extension

        build = cpp_extension._jit_compile

        def build_for_the_target(name: str, sources: Any, cflags: Any, cuda_flags: Any, *rest: Any, **more: Any) -> Any:
            given = inspect.signature(build).bind(name, sources, cflags, cuda_flags, *rest, **more).arguments
            if not any(Path(source).suffix == ".cu" for source in sources):
                return build(name, sources, cflags, cuda_flags, *rest, **more)
            return self._built(name, list(map(Path, sources)), cuda_flags or (), given["extra_include_paths"] or ())

        cpp_extension._jit_compile = build_for_the_target  # type: ignore[assignment]

    def _built(self, name: str, sources: list[Path], flags: Sequence[str], folders: Sequence[str]) -> ModuleType:
        targets = [target for target in map(Target, self.gpu.targets) if target.vendor == "nvidia"]
        try:
            if not targets:
                raise NotChecked(f"the extension {name} is not built for {self.target.name}")
            cuda = (source.resolve() for source in sources if source.suffix == ".cu")
            extension = _Extension([extension_build.device_code(name, each, flags, folders, targets) for each in cuda])
        except NotChecked as problem:
            extension = _Extension((), str(problem))
        text = "\n".join(source.read_text(errors="replace") for source in sources)
        self._define_operators(extension, text)
        module = self._unloaded(name, extension)
        for function, native in _BINDING.findall(text):
            declared = re.search(rf"(\S+)\s+{re.escape(native.rpartition(':')[2])}\s*\(", text) if native else None
            setattr(module, function, functools.partial(self._call, extension, declared[1] if declared else ""))
        return module

    def _unloaded(self, name: str, extension: _Extension) -> ModuleType:
        def function(attribute: str) -> Callable[..., Any]:
            if attribute.startswith("_"):
                raise AttributeError(attribute)
            return functools.partial(self._call, extension, "")

        module = ModuleType(name)
        vars(module)["__getattr__"] = function
        return module

    def _define_operators(self, extension: _Extension, text: str) -> None:
        for block in _LIBRARY.finditer(text):
            _libraries.append(library := torch.library.Library(block[1], "FRAGMENT"))
            for schema in ("".join(re.findall('"([^"]*)"', each)) for each in _SCHEMA.findall(block[0])):
                if "->" in schema and not hasattr(getattr(torch.ops, block[1]), schema.partition("(")[0].strip()):
                    returns = schema.rpartition("->")[2].strip()
                    library.impl(library.define(schema), functools.partial(self._call, extension, returns), "CUDA")

    def _watch_imports(self) -> None:
        """For those that setuptools has built in the project's folder."""
        create, execute = ExtensionFileLoader.create_module, ExtensionFileLoader.exec_module

        @functools.cache
        def has_kernels(path: str) -> bool:
            return self.gpu.project.relative(path) is not None and b".nv_fatbin\0" in Path(path).read_bytes()

        def create_or_stand_in(loader: ExtensionFileLoader, spec: ModuleSpec) -> ModuleType:
            try:
                return create(loader, spec)
            except ImportError as error:
                if not (_CUDA_LIBRARY.search(str(error)) and has_kernels(loader.path)):
                    raise
                return self._unloaded(spec.name, _Extension([Path(loader.path)]))

        def execute_and_watch(loader: ExtensionFileLoader, module: ModuleType) -> None:
            execute(loader, module)
            for name, value in list(vars(module).items()) if has_kernels(loader.path) else ():
                if isinstance(value, BuiltinFunctionType):
                    setattr(module, name, functools.partial(self._call_if_on_gpu, Path(loader.path), value))

        ExtensionFileLoader.create_module = create_or_stand_in  # type: ignore[method-assign, assignment]
        ExtensionFileLoader.exec_module = execute_and_watch  # type: ignore[method-assign, assignment]

    def _call_if_on_gpu(self, file: Path, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tensors = _tensors(args, kwargs)
        if not any(tensor.is_cuda for tensor in tensors) and (tensors or not self.gpu.gpu_used):
            return function(*args, **kwargs)
        returns = re.search(r"-> (\S+)", function.__doc__ or "")  # pybind11 writes the signature there
        return self._call(_Extension([file]), returns[1] if returns else "", *args, **kwargs)

    def _call(self, extension: _Extension, returns: str, /, *args: Any, **kwargs: Any) -> Any:
        for file in extension.files:
            state.listener.called_into(file)
        if extension.problem:
            state.listener.missed(extension.problem)
        self.gpu.host_code_left_out = True
        tensors, result = _tensors(args, kwargs), None
        if returns not in ("void", "None", "()"):
            if not (tensors and re.fullmatch(r"(torch::|at::|torch\.)?Tensor", returns)):
                self.gpu.launch_left_out(tensors or None)
                raise NeedsGpu("what this function of an extension returns is known only by running it")
            result = self.gpu.guessed(torch.empty_like(tensors[0]))
        self.gpu.launch_left_out([*tensors, *([] if result is None else [result])] or None)
        return result


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    return [each for each in leaves((args, kwargs), "").values() if isinstance(each, torch.Tensor)]
