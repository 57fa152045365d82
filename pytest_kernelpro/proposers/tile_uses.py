"""Where a tile's size must be replaced so that the launch, and nothing else, gets the new one."""

import ast
from dataclasses import dataclass

from pytest_kernelpro.proposers.launch_call import LaunchCall
from pytest_kernelpro.proposers.scope import (
    Binding,
    Located,
    bindings,
    contains,
    end_of,
    loads,
    names_read,
    replaced_by,
    start_of,
)
from pytest_kernelpro.proposers.triton_knobs import DEFAULTS, Anatomy

_REDUCTIONS = ("sum", "amax", "amin", "max", "min", "any", "all", "logsumexp")


@dataclass(frozen=True)
class TileUses:
    # Beside the launch's argument itself.
    places: tuple[ast.expr, ...]
    # The new size must be known before this.
    first: ast.stmt


def uses_of_tile(call: LaunchCall, tile: str, anatomy: Anatomy, *, is_verified_alone: bool) -> TileUses | None:
    """None if it cannot be changed at this call."""
    argument = call.arguments.get(tile)
    own = names_read(argument) if isinstance(argument, ast.Name) else set()
    grid_feed = _feed(call, call.grid_parts, own)
    grid_code: list[Located] = [*call.grid_parts, *(binding.value for binding in grid_feed)]
    needs_grid = tile in anatomy.program_tiles and not _grid_reads(call, tile, grid_code)
    if argument is None:
        is_free = not needs_grid and not _is_looked_up_outside(call, tile, grid_code)
        return TileUses((), call.statement) if is_free else None

    settings = [value for name, value in call.arguments.items() if name in (*anatomy.tiles, *DEFAULTS)]
    others = [part for part in (*call.node.args, *(word.value for word in call.node.keywords)) if part not in settings]
    feed = _feed(call, [call.node.func, *others], own)
    if isinstance(argument, ast.Constant):
        places = _divisors(argument, grid_code) if needs_grid else []
    else:
        places = _occurrences(argument, [call.node.func, *others, *(binding.value for binding in feed)])
    if needs_grid and not any(contains(code, place) for code in grid_code for place in places):
        return None
    rivals = [call.arguments[name] for name in anatomy.tiles if name != tile and name in call.arguments]
    if isinstance(argument, ast.Constant):
        rivals = [call.arguments[name] for name in anatomy.program_tiles if call.arguments.get(name) in rivals]
    if places and (_occurrences(argument, list(rivals)) or (isinstance(argument, ast.Constant) and len(places) > 1)):
        return None  # there is no telling which of them a place means
    if _reaches_other_code(call, places, feed, settings, is_verified_alone):
        return None
    if is_verified_alone and _is_used_elsewhere(call, argument, places):
        return None
    earlier = (s for s in call.scope.before(call.statement) if any(contains(s, place) for place in places))
    first = next(earlier, call.statement)
    return TileUses(tuple(places), first) if not places or call.can_read(argument, first) else None


def _feed(call: LaunchCall, parts: list[ast.expr], known: set[str]) -> list[Binding]:
    """The assignments that those parts of the call are computed from, in order, short of the `known` names'."""
    needed = set().union(*map(names_read, parts)) - known
    found: list[Binding] = []
    for statement in reversed(call.scope.before(call.statement)):
        inner = [statement] if bindings(statement) else [s for s in ast.walk(statement) if isinstance(s, ast.stmt)]
        for each in sorted(inner, key=start_of, reverse=True):
            feeding = [binding for binding in bindings(each) if binding.names & needed]
            needed -= replaced_by(each) if each is statement else set()
            needed |= {name for binding in feeding for name in names_read(binding.value)} - known
            found[:0] = feeding
    return found


def _grid_reads(call: LaunchCall, tile: str, grid_code: list[Located]) -> bool:
    """As `lambda meta: meta["BLOCK"]` does."""
    functions = [
        node for code in grid_code for node in ast.walk(code) if isinstance(node, ast.Lambda | ast.FunctionDef)
    ]
    reads = (f"{f.args.args[0].arg}[{tile!r}]" in ast.unparse(f) for f in functions if f.args.args)
    is_elsewhere = not functions and tile in call.site.read_by_grid
    return is_elsewhere or any(reads)


def _is_looked_up_outside(call: LaunchCall, tile: str, grid_code: list[Located]) -> bool:
    """As `options["BLOCK"]` is, by code that would go on using the old size."""
    functions = [
        node for code in grid_code for node in ast.walk(code) if isinstance(node, ast.Lambda | ast.FunctionDef)
    ]
    metas = {f.args.args[0].arg for f in functions if f.args.args}
    return any(
        isinstance(node, ast.Subscript)
        and isinstance(node.ctx, ast.Load)
        and ast.unparse(node.slice) == repr(tile)
        and ast.unparse(node.value) not in metas
        for node in ast.walk(call.scope.node)
    )


def _occurrences(expression: ast.expr, code: list[Located]) -> list[ast.expr]:
    wanted = ast.dump(expression)
    nodes = (node for part in code for node in ast.walk(part) if type(node) is type(expression))
    return list(dict.fromkeys(node for node in nodes if isinstance(node, ast.expr) and ast.dump(node) == wanted))


def _divisors(number: ast.Constant, code: list[Located]) -> list[ast.expr]:
    """A number stands for the tile only where a size is divided by it. `(n + 63) // 64` hides a second place."""
    found: list[ast.expr] = []
    for node in (node for part in code for node in ast.walk(part)):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv):
            found += [] if isinstance(getattr(node.left, "op", None), ast.Add | ast.Sub) else [node.right]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("cdiv"):
            found += node.args[1:]
    return list(dict.fromkeys(node for node in found if ast.dump(node) == ast.dump(number)))


def _reaches_other_code(
    call: LaunchCall, places: list[ast.expr], feed: list[Binding], settings: list[ast.expr], is_verified_alone: bool
) -> bool:
    """Whether a value that changes with the tile is read by more than the launch."""
    derived: dict[str, Located] = {}
    for binding in feed:
        if names_read(binding.value) & derived.keys() or any(contains(binding.value, place) for place in places):
            derived |= dict.fromkeys(binding.names, binding.value)
    if is_verified_alone and derived.keys() & call.site.tensors.keys():
        return True
    methods = (node for node in ast.walk(call.scope.node) if isinstance(node, ast.Attribute))
    reduced = [method.value for method in methods if method.attr in _REDUCTIONS]
    for use in loads(call.scope.node):
        if use.id not in derived or start_of(use) < end_of(derived[use.id]):
            continue
        if any(use.id in replaced_by(s) and start_of(s) > end_of(derived[use.id]) for s in call.scope.before(use)):
            continue
        if any(contains(setting, use) for setting in settings):
            return True
        if contains(call.node, use) or any(contains(binding.value, use) for binding in feed):
            continue
        # A buffer of partial results may be summed afterwards, as the whole function is verified.
        if use not in reduced:
            return True
    return False


def _is_used_elsewhere(call: LaunchCall, argument: ast.expr, places: list[ast.expr]) -> bool:
    if not isinstance(argument, ast.Name):
        return False
    stores = [store for store in call.scope.stores(argument.id) if start_of(store) < start_of(call.node)]
    settled = max((end_of(call.scope.statement_of(store)) for store in stores), default=(0, 0))
    uses = (use for use in loads(call.scope.node) if use.id == argument.id and start_of(use) > settled)
    return any(use not in places and not contains(call.node, use) for use in uses)
