"""The warm parent's own process: it imports libraries, and forks workers. No code of the project ever runs in it."""

import ctypes
import importlib
import json
import logging
import os
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Mapping
from typing import Any, NoReturn

from pytest_kernelpro.heavy_import import without_collections
from pytest_kernelpro.worker import __main__ as worker
from pytest_kernelpro.worker import inductor_adapter, namespaces

_log = logging.getLogger(__name__)
_MOST_BYTES, _MOST_DESCRIPTORS = 1 << 20, 8
_NOT_INITIALISED = 3


def _set_environment(environment: Mapping[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None


def _preload(names: list[str]) -> None:
    # Or asking whether there is a GPU would start the driver, which a fork cannot use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    with without_collections():
        for name in names:
            try:
                importlib.import_module(name)
            except Exception:  # a worker that needs it will raise the same error
                _log.debug("preloading %s failed", name, exc_info=True)


def _has_started_cuda() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuCtxGetCurrent(ctypes.byref(ctypes.c_void_p())) != _NOT_INITIALISED)


def _obstacle(root: str) -> str:
    """Why a fork would not be as good as a new process."""
    for name, module in list(sys.modules.items()):
        file = str(getattr(module, "__dict__", {}).get("__file__"))
        is_own = name == "__main__" or name.partition(".")[0] == __package__.partition(".")[0]
        if file.startswith(f"{root}/") and "-packages/" not in file and not is_own:
            return f"a library has imported the project's {name}"
    if threading.active_count() > 1:
        return "a library has started a thread"
    return "a library has started CUDA" if _has_started_cuda() else ""


def _lead(request: dict[str, Any], reports: int, output: int, descriptors: list[int]) -> NoReturn:
    """Heads the process group from outside the sandbox, and reports its own number and how the worker ended."""
    try:
        os.setsid()
        worker.die_with_parent()
        _set_environment(request["environment"])
        inductor_adapter.move_precompiled_headers()
        for stream in (1, 2):
            os.dup2(output, stream)
        os.close(output)
        keeper = namespaces.enter(request["prefix"]) if request["prefix"] else None
        os.chdir(request["cwd"])
        if not (pid := os.fork()):
            os.close(reports)
            for pipe in filter(None, (keeper.stdin, keeper.stdout) if keeper else ()):
                pipe.close()
            _work(descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        os.write(reports, b"%d\n" % os.getpid())
        os.write(reports, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    except OSError as error:
        os.write(reports, f"{error}\n".encode())
    finally:
        os._exit(0)


def _work(descriptors: list[int]) -> NoReturn:
    try:
        worker.work(*descriptors)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main(connection: socket.socket) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The second is imported by a process's first backward pass.
    _preload(["pytest_kernelpro.worker.session", "torch.fx.experimental.symbolic_shapes"])
    while True:
        data, descriptors, *_ = socket.recv_fds(connection, _MOST_BYTES, _MOST_DESCRIPTORS)
        if not data:
            os._exit(0)
        request = json.loads(data)
        if request["do"] == "import":
            _set_environment(request["environment"])
            _preload(request["names"])
        elif request["do"] == "reap":
            os.waitpid(request["pid"], 0)
        elif request["do"] == "close":
            pass
        elif obstacle := _obstacle(request["root"]):
            os.write(descriptors[0], f"{obstacle}\n".encode())
        elif not os.fork():
            connection.close()
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            _lead(request, descriptors[0], descriptors[1], descriptors[2:])
        for descriptor in descriptors:
            os.close(descriptor)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
