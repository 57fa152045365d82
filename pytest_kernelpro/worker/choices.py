"""Inside a worker: listing what a caller could choose otherwise, and making the call with other choices."""

import inspect
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from pytest_kernelpro.capture.call import DEFAULT, Call, Inputs, is_argument, tensors_in
from pytest_kernelpro.capture.reachable import Reach, holding
from pytest_kernelpro.capture.tensors import is_plain, leaves
from pytest_kernelpro.verify.runner import AS_NEW, GIVEN_LAYERS, HOOKS, Choice
from pytest_kernelpro.worker import construction

_ATTRIBUTE, _CONSTRUCTOR, _LENGTH, _FIELD = "attribute ", "constructor ", "length ", "field "
_PYTORCHS_OWN = frozenset(vars(nn.Module())) | {"inplace", "device", "dtype"}


def _is_plain_value(value: object) -> bool:
    return value is None or type(value) in (bool, int, float, str) or getattr(value, "is_floating_point", 0) is True


def _encoded(value: object) -> Any:
    return {"dtype": str(value).removeprefix("torch.")} if isinstance(value, torch.dtype) else value


def decoded(scalars: Inputs) -> Inputs:
    return {name: getattr(torch, each["dtype"]) if isinstance(each, dict) else each for name, each in scalars.items()}


def _parameters(function: Any) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):  # a built-in has no signature
        return {}


def _hint(parameter: inspect.Parameter | None) -> str:
    return "" if parameter is None or parameter.annotation is parameter.empty else str(parameter.annotation)


def listed(call: Call, used: Collection[str]) -> list[Choice]:
    """`used` are the names in the code that has run. No other attribute can matter."""
    choices = [*_of_the_call(call), *_of_fields(call, used)]
    for prefix, owner in call.owners.items():
        choices += [*_of_the_constructor(prefix, owner, used), *_of_attributes(prefix, owner, used)]
    if holders := _holders_of_state(call, call.arguments):
        kinds = " and ".join(dict.fromkeys(type(each).__name__ for each in holders))
        choices.append(Choice(AS_NEW, f"newly built {kinds}", False))
    if _given_layers(call):
        choices.append(Choice(GIVEN_LAYERS, "kind of layer as the constructor's argument", False))
    if _layers(call):
        choices.append(Choice(HOOKS, "hook or adapter on the module's layers", False, is_inner=True))
    return sorted(choices, key=lambda choice: choice.is_inner)


def _of_the_call(call: Call) -> Iterator[Choice]:
    function, (args, kwargs) = call.function, call.arguments
    parameters = _parameters(function.forward if isinstance(function, nn.Module) else function)
    positional = [each.name for each in parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    given = {f"args[{at}]": (word, value) for at, (word, value) in enumerate(zip(positional, args, strict=False))}
    given |= {f"args[{at}]": (f"args[{at}]", args[at]) for at in range(len(given), len(args))}
    given |= {f"kwargs[{word!r}]": (word, value) for word, value in kwargs.items()}
    for name, (word, value) in given.items():
        for path, leaf in leaves(value, "").items():
            if _is_plain_value(leaf):
                yield Choice(name + path, word + path, _encoded(leaf), "" if path else _hint(parameters.get(word)))
    for name, (word, value) in given.items():
        # Not a list of sizes, whose length is a rank.
        for path, items in Reach({"": value}).tables.items():
            if isinstance(items, list) and len(items) > 1 and (path.endswith("]") or is_plain(items[0])):
                yield Choice(_LENGTH + name + path, f"length of {word}{path}", len(items))
    passed = {word for word, _ in given.values()}
    for word, parameter in parameters.items():
        is_open = word not in passed and parameter.kind is not parameter.POSITIONAL_ONLY and not word.startswith("_")
        if is_open and _is_plain_value(parameter.default):
            yield Choice(DEFAULT + word, word, _encoded(parameter.default), _hint(parameter))


def _reach(call: Call, arguments: tuple[Any, Any]) -> Reach:
    """A module's settings come from its constructor, but an object such as an optimiser keeps them in containers."""
    owner = call.owners.get("")
    fields = {} if isinstance(owner, nn.Module) else _fields(owner)
    tables = {name: each for name, each in fields.items() if isinstance(each, dict | list) and name[:1] != "_"}
    return Reach({"args": arguments[0], "kwargs": arguments[1], **tables})


def _of_fields(call: Call, used: Collection[str]) -> Iterator[Choice]:
    """Those inside objects that are passed, such as a configuration, and inside the called object's containers."""
    reach, plain = _reach(call, call.arguments), leaves(call.arguments[0], "args") | leaves(call.arguments[1], "kwargs")
    sizes = {size for tensor in tensors_in(call.inputs).values() for size in tensor.shape if size > 1}
    for name, (_, key) in reach.places.items():
        value = reach.leaves.get(name, reach)
        if name not in plain and isinstance(key, str) and key in used and _is_plain_value(value):
            # Changed alone, a size no longer fits its tensors.
            is_inner = key.startswith("_") or (type(value) is int and value in sizes)
            yield Choice(_FIELD + name, name, _encoded(value), is_inner=is_inner)


def _fields(holder: object) -> dict[str, Any]:
    """Of a module, or of a plain object such as a configuration."""
    if is_plain(holder) or inspect.isroutine(holder) or inspect.isclass(holder) or inspect.ismodule(holder):
        return {}
    absent = {name: None for name, value in getattr(holder, "_parameters", {}).items() if value is None}
    fields = dict(getattr(holder, "__dict__", {})) | absent
    return {name: value for name, value in fields.items() if name not in _PYTORCHS_OWN}


def _constructor_code(module: object) -> list[Any]:
    constructors = (inspect.unwrap(vars(kind).get("__init__", len)) for kind in type(module).__mro__)
    return [each.__code__ for each in constructors if inspect.isfunction(each)]


def _of_the_constructor(prefix: str, owner: object, used: Collection[str]) -> Iterator[Choice]:
    if not isinstance(owner, nn.Module):
        return
    parameters, kind = _parameters(type(owner).__init__), type(owner).__name__
    used = {*used, *(name for part in owner.modules() for code in _constructor_code(part) for name in code.co_names)}
    for word, value in construction.arguments_of(owner).items():
        fields = {} if isinstance(value, nn.Module) else _fields(value)
        options = {word: value} | {f"{word}.{field}": each for field, each in fields.items() if field in used}
        for path, each in options.items():
            if _is_plain_value(each) and path not in _PYTORCHS_OWN:
                name, label = f"{_CONSTRUCTOR}{prefix}:{path}", f"{kind}'s argument {path}"
                yield Choice(name, label, _encoded(each), _hint(parameters.get(path)))


def _holders(owner: object) -> dict[str, object]:
    """By the path that leads to their attributes."""
    parts: dict[str, object] = {"": owner}
    if isinstance(owner, nn.Module):
        parts |= {f"{path}.": part for path, part in owner.named_modules() if path}
    return parts | {f"{name}.": value for name, value in _fields(owner).items() if _fields(value)}


def _of_attributes(prefix: str, owner: object, used: Collection[str]) -> Iterator[Choice]:
    arguments = construction.arguments_of(owner)
    stated = [*arguments.values(), *(value for code in _constructor_code(owner) for value in code.co_consts)]
    for path, holder in _holders(owner).items():
        is_callers = holder is owner or any(holder is each for each in arguments.values())
        for word, value in _fields(holder).items():
            # A size that is changed alone no longer fits the others, so the constructor has to choose it.
            if word not in used or not _is_plain_value(value) or (type(value) is int and arguments):
                continue
            is_derived = holder is owner and type(value) is float and value not in filter(_is_plain_value, stated)
            name, label = f"{_ATTRIBUTE}{prefix}:{path}{word}", f"attribute {prefix}{path}{word}"
            yield Choice(name, label, _encoded(value), is_inner=bool(arguments) and (is_derived or not is_callers))


def _layers(call: Call) -> list[nn.Module]:
    roots = [owner for owner in call.owners.values() if isinstance(owner, nn.Module)]
    return [part for root in roots for part in root.modules() if part is not root and list(part.parameters(False))]


def _given_layers(call: Call) -> list[nn.Module]:
    """Those that a constructor was handed, where a caller may as well hand it a subclass or an adapter."""
    given = [each for owner in call.owners.values() for each in construction.arguments_of(owner).values()]
    return [layer for layer in _layers(call) if any(layer is each for each in given)]


def _holders_of_state(call: Call, arguments: tuple[Any, Any]) -> list[object]:
    """Objects that hold tensors and can be built again, other than modules."""
    objects = {id(each): each for each in (call.owners.get(""), *leaves(arguments, "").values())}
    return [
        each
        for each in objects.values()
        if not isinstance(each, nn.Module)
        and tensors_in(Reach(_fields(each)).leaves)
        and construction.needed_arguments(each) is not None
    ]


def _by_owner(inputs: Inputs, kind: str) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for name in (name for name in inputs if name.startswith(kind)):
        prefix, _, path = name.removeprefix(kind).rpartition(":")
        found[prefix][path] = inputs[name]
    return found


def _typical(inputs: Inputs) -> torch.Tensor:
    """Whose device and type a new object gets."""
    floats = [(name, each) for name, each in tensors_in(inputs).items() if each.is_floating_point()]
    return max(floats, key=lambda pair: is_argument(pair[0]))[1] if floats else torch.empty(0)


@contextmanager
def _setting(holder: object, word: str, value: object) -> Iterator[None]:
    parameters = getattr(holder, "_parameters", {})
    table = parameters if word in parameters else vars(holder)
    if word not in table:  # a patch may have dropped it
        yield
        return
    before, table[word] = table[word], value
    try:
        yield
    finally:
        table[word] = before


@contextmanager
def applied(call: Call, inputs: Inputs, arguments: tuple[Any, Any] = ((), {})) -> Iterator[None]:
    """Inside `call.using`, which gives the `arguments` and mends their lists afterwards."""
    with ExitStack() as stack:
        for each in _holders_of_state(call, arguments) if inputs.get(AS_NEW) else ():
            stack.enter_context(construction.as_new(each, _typical(inputs)))
        for name in (name for name in inputs if name.startswith((_LENGTH, _FIELD))):
            reach, path = _reach(call, arguments), name.partition(" ")[2]
            if name.startswith(_FIELD) and path in reach.places:
                stack.enter_context(holding([(*reach.places[path], inputs[name])]))
            elif isinstance(items := reach.tables.get(path), list):
                del items[inputs[name] :]
        for prefix, changes in _by_owner(inputs, _CONSTRUCTOR).items():
            stack.enter_context(construction.rebuilt(call.owners[prefix], changes, _typical(inputs)))
        for prefix, changes in _by_owner(inputs, _ATTRIBUTE).items():
            holders = _holders(call.owners[prefix])
            for path, value in changes.items():
                word = path.rpartition(".")[2]
                if (holder := holders.get(path.removesuffix(word))) is not None:
                    stack.enter_context(_setting(holder, word, value))
        for layer in _layers(call) if inputs.get(HOOKS) else _given_layers(call) if inputs.get(GIVEN_LAYERS) else ():
            stack.enter_context(layer.register_forward_hook(lambda _, __, out: out * 0.5 if is_plain(out) else out))
        yield
