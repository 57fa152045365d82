"""Inside a worker: noting how the test builds its modules, and building a module or another object again."""

import copy
import functools
import inspect
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import nn

# By module's id, the arguments that its class was called with, by name.
_arguments: dict[int, dict[str, Any]] = {}
_noting_init: Any = None


def _note(module: nn.Module, frame: FrameType) -> None:
    outermost = None
    while frame.f_code.co_name == "__init__" and frame.f_back:
        given = inspect.getargvalues(frame)
        if not given.args or given.locals.get(given.args[0]) is not module:
            break
        frame, outermost = frame.f_back, given
    if outermost and not (outermost.varargs and outermost.locals[outermost.varargs]):
        named = {name: outermost.locals[name] for name in outermost.args[1:] if name in outermost.locals}
        _arguments[id(module)] = named | (outermost.locals[outermost.keywords] if outermost.keywords else {})
        weakref.finalize(module, _arguments.pop, id(module), None)


def _noting(plain_init: Callable[..., None]) -> Callable[..., None]:
    """A new one each time: torch.compile wraps the constructor too, and may hold on to an earlier one."""

    @functools.wraps(plain_init)
    def init(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        plain_init(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            _note(self, sys._getframe(1))

    return init


def note_arguments(is_on: bool) -> None:
    """Off while the kernel is called, which may build modules too and must not be slowed."""
    global _noting_init
    if is_on and nn.Module.__init__ is not _noting_init:
        nn.Module.__init__ = _noting_init = _noting(nn.Module.__init__)  # type: ignore[method-assign]
    elif not is_on and nn.Module.__init__ is _noting_init:
        nn.Module.__init__ = vars(_noting_init)["__wrapped__"]  # type: ignore[method-assign]


def arguments_of(module: object) -> dict[str, Any]:
    return _arguments.get(id(module), {})


def _changed(arguments: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`config.eps` is a field of the argument `config`."""
    arguments = dict(arguments)
    for path, value in changes.items():
        name, _, field = path.partition(".")
        if field:
            arguments[name] = copy.copy(arguments[name])
            object.__setattr__(arguments[name], field, value)
        else:
            arguments[name] = value
    return arguments


def _same_in_every_worker(name: str, like: torch.Tensor) -> torch.Tensor:
    """A patch may change the order in which a constructor draws. In bfloat16 first, so that any type holds them."""
    generator = torch.Generator(like.device).manual_seed(zlib.crc32(name.encode()))
    drawn = torch.randn(like.shape, generator=generator, device=like.device, dtype=torch.float32)
    return drawn.mul_(like.shape[-1] ** -0.5 if like.dim() > 1 else 0.5).bfloat16().to(like.dtype)


def _built(kind: type[Any], arguments: Mapping[str, Any], like: torch.Tensor) -> Any:
    with torch.random.fork_rng(devices=[like.device] if like.is_cuda else []), torch.device(like.device):
        torch.manual_seed(0)
        return kind(**arguments)


@contextmanager
def _in_place_of(old: object, new: object) -> Iterator[None]:
    """Meanwhile the old one, wherever it is referred to, is the new one."""
    state = vars(old)
    object.__setattr__(old, "__dict__", vars(new))
    try:
        yield
    finally:
        object.__setattr__(old, "__dict__", state)


def needed_arguments(holder: object) -> dict[str, Any] | None:
    """What its class must be called with, if it keeps each under the same name."""
    if not inspect.isfunction(constructor := type(holder).__init__):
        return None
    parameters = list(inspect.signature(constructor).parameters.values())[1:]
    named = (each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    needed = [each.name for each in named if each.default is each.empty]
    return {name: vars(holder)[name] for name in needed} if set(needed) <= vars(holder).keys() else None


def as_new(holder: object, like: torch.Tensor) -> AbstractContextManager[None]:
    """As a cache is before its first step."""
    return _in_place_of(holder, _built(type(holder), needed_arguments(holder) or {}, like))


def rebuilt(module: nn.Module, changes: Mapping[str, Any], like: torch.Tensor) -> AbstractContextManager[None]:
    """It keeps the parameters that still fit."""
    old = dict(module.named_parameters())
    new = _built(type(module), _changed(arguments_of(module), changes), like)
    like = next((each for each in old.values() if each.is_floating_point()), like)
    new.to(like.device, like.dtype).train(module.training)
    for name, parameter in new.named_parameters():
        if name in old and old[name].shape == parameter.shape:
            parameter.data = old[name].detach()
        elif parameter.is_floating_point():
            parameter.data = _same_in_every_worker(name, parameter)
        parameter.requires_grad_(old.get(name, like).requires_grad and parameter.is_floating_point())
    return _in_place_of(module, new)
