"""Building the device code of a PyTorch extension, which needs neither a GPU nor a CUDA build of PyTorch."""

import hashlib
import os
import re
import shlex
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

from pytest_kernelpro import tools
from pytest_kernelpro.errors import NotChecked, ToolFailed
from pytest_kernelpro.storage import cache_folder, write_atomically
from pytest_kernelpro.target import Target

_TOOLKIT_HEADER = re.compile(r"fatal error: (cu\w+\.h|(?:crt|nv|cub|thrust|cuda)/[\w/.]+): No such file")


def device_code(
    name: str, source: Path, flags: Sequence[str], include_paths: Sequence[str], targets: Sequence[Target]
) -> Path:
    """A fatbin. Raises NotChecked if this machine cannot build it, and RuntimeError if the source is at fault."""
    if not tools.find("nvcc"):
        raise NotChecked(f"the extension {name} was not built: install the CUDA toolkit, for its nvcc and headers")
    options = _options(name, flags, include_paths, targets)
    with tempfile.TemporaryDirectory(prefix="kernelpro-") as scratch:
        try:
            needed = tools.run("nvcc", *options, "-M", source).partition(" : ")[2]
            files = map(Path, shlex.split(needed.replace("\\\n", " ")))
            digest = hashlib.sha256(" ".join([tools.run("nvcc", "--version"), str(source), *options]).encode())
            for file in files:
                digest.update(file.read_bytes())
            built = cache_folder() / "extensions" / digest.hexdigest() / f"{name}.fatbin"
            if not built.exists():
                tools.run("nvcc", *options, "-fatbin", source, "-o", Path(scratch, "code"))
                write_atomically(built, Path(scratch, "code").read_bytes())
        except NotChecked as error:
            said = error.said if isinstance(error, ToolFailed) else str(error)
            if header := _TOOLKIT_HEADER.search(said):
                raise NotChecked(
                    f"the extension {name} was not built: install the part of the CUDA toolkit that has {header[1]}"
                ) from None
            raise RuntimeError(f"Error building extension '{name}':\n{said}") from None
    return built


def _options(name: str, flags: Sequence[str], include_paths: Sequence[str], targets: Sequence[Target]) -> list[str]:
    """PyTorch's own, and a line table."""
    from torch.utils import cpp_extension

    arches = ";".join("{}.{}".format(*target.capability) for target in targets)
    with mock.patch.dict("os.environ", TORCH_CUDA_ARCH_LIST=os.environ.get("TORCH_CUDA_ARCH_LIST") or arches):
        code_for = cpp_extension._get_cuda_arch_flags(list(flags))
    folders = [*include_paths, *cpp_extension.include_paths(), sysconfig.get_path("include")]
    given = [word for flag in flags for word in shlex.split(flag)]
    return [
        *(f"-I{Path(folder).resolve()}" for folder in folders),
        f"-DTORCH_EXTENSION_NAME={name}",
        "-DTORCH_API_INCLUDE_EXTENSION_H",
        # A CPU build lacks that one generated header.
        *(
            []
            if Path(cpp_extension.include_paths()[0], "c10/cuda/impl/cuda_cmake_macros.h").exists()
            else ["-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE"]
        ),
        *cpp_extension.COMMON_NVCC_FLAGS,
        *code_for,
        *([] if any(word.startswith(("-std", "--std")) for word in given) else ["-std=c++20"]),
        *([] if "-G" in given else ["-lineinfo"]),
        *given,
    ]
