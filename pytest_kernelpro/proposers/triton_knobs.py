"""Which constants of a Triton kernel are tile sizes, and which settings are worth trying."""

import ast
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

Config = dict[str, int]

DEFAULTS = {"num_warps": 4, "num_stages": 3}
# Rows, columns, depth in bytes, warps, stages: the shapes that keep tensor cores fed, best guess first.
_MATMUL_SHAPES = (
    (128, 256, 128, 8, 3),
    (128, 128, 128, 4, 4),
    (256, 128, 128, 8, 4),
    (128, 128, 64, 4, 4),
    (64, 128, 128, 4, 4),
    (64, 64, 128, 4, 4),
)
_ELEMENTS_PER_THREAD = (8, 16, 4)
_WARPS = (1, 2, 4, 8, 16, 32)
# A block that is reduced or carried round a loop pays for each warp in barriers, so it does best with few.
_ELEMENTS_PER_THREAD_OF_A_WHOLE_BLOCK = 24
_LARGEST_TILE_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Anatomy:
    tiles: tuple[str, ...]
    # Of a matrix product's accumulator and loop, where they can be told.
    rows_columns_depth: tuple[str, str, str] | None
    has_dot: bool
    has_loop: bool
    fully_masked: bool
    # Every constant that is the size of a block, tile or not.
    blocks: tuple[str, ...] = ()
    # The tiles that step from one program to the next, which the grid must follow.
    program_tiles: tuple[str, ...] = ()


def _called(node: ast.AST) -> str:
    if not isinstance(node, ast.Call):
        return ""
    return node.func.attr if isinstance(node.func, ast.Attribute) else getattr(node.func, "id", "")


def _names(nodes: list[ast.expr]) -> list[str]:
    return [node.id for node in nodes if isinstance(node, ast.Name)]


def anatomy_of(source: str, constants: Mapping[str, object]) -> Anatomy:
    """A tile size spans a block and also steps from one block to the next.

    A constant that only spans one, such as a block that must cover a whole row, is no free choice.
    """
    nodes = list(ast.walk(ast.parse(source)))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    spans = {name for call in calls if _called(call) == "arange" for name in _names(call.args)}
    spans |= {
        name
        for call in calls
        for word in call.keywords
        if word.arg == "block_shape"
        for name in _names(getattr(word.value, "elts", []))
    }
    program_indices = _program_indices(nodes)
    loops = [node.iter for node in nodes if isinstance(node, ast.For) and isinstance(node.iter, ast.Call)]
    loop_steps = [name for loop in loops for name in _names(loop.args[2:3])]
    loop_steps += [
        name
        for loop in loops
        for c in ast.walk(loop)
        if isinstance(c, ast.Call) and _called(c) == "cdiv"
        for name in _names(c.args[1:])
    ]
    program_steps = {
        name
        for node in nodes
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)
        for side, other in ((node.left, node.right), (node.right, node.left))
        if "pid" in ast.unparse(other) or "program_id" in ast.unparse(other) or ast.unparse(other) in program_indices
        for name in _names([side])
    }
    tiles = tuple(name for name in constants if name in spans and name in (*loop_steps, *program_steps))
    shapes = (_names(getattr(call.args[0], "elts", [])) for call in calls if _called(call) == "zeros" and call.args)
    accumulator = next((shape for shape in shapes if len(shape) == 2 and set(shape) <= set(tiles)), [])
    depth = [name for name in loop_steps if name in tiles and name not in accumulator]
    has_dot = any(_called(call) in ("dot", "dot_scaled") for call in calls)
    accesses = [call for call in calls if _called(call) in ("load", "store")]
    return Anatomy(
        tiles,
        (accumulator[0], accumulator[1], depth[0]) if has_dot and accumulator and depth else None,
        has_dot,
        has_loop=bool(loops),
        fully_masked=all(_is_masked(call) for call in accesses),
        blocks=tuple(name for name in constants if name in spans),
        program_tiles=tuple(name for name in tiles if name in program_steps),
    )


def _program_indices(nodes: list[ast.AST]) -> set[str]:
    """The names that hold a program's number, or a part of it that was split off by division."""
    found: set[str] = set()
    for assignment in sorted((node for node in nodes if isinstance(node, ast.Assign)), key=lambda node: node.lineno):
        parts = list(ast.walk(assignment.value))
        quotients = [p for p in parts if isinstance(p, ast.BinOp) and isinstance(p.op, ast.FloorDiv | ast.Mod)]
        if any(_called(part) == "program_id" for part in parts) or any(ast.unparse(q.left) in found for q in quotients):
            found |= {name.id for name in ast.walk(assignment.targets[0]) if isinstance(name, ast.Name)}
    return found


def _is_masked(access: ast.Call) -> bool:
    positional = 2 if _called(access) == "load" else 3
    return len(access.args) >= positional or any(word.arg in ("mask", "boundary_check") for word in access.keywords)


@dataclass(frozen=True)
class Space:
    """The settings of one launch that may be tried."""

    anatomy: Anatomy
    start: Config
    element_bytes: int
    shared_bytes: int
    largest_tile: Mapping[str, int]
    # The sizes of the blocks that cannot be changed.
    fixed_blocks: Mapping[str, int] = field(default_factory=dict)
    # Tiles that the launching function is handed. They often describe the data, so they are changed last.
    inherited: tuple[str, ...] = ()

    @property
    def is_staged(self) -> bool:
        """A launch's stages pipeline only the loads that feed a product."""
        return self.anatomy.has_loop and self.anatomy.has_dot

    def first_guesses(self) -> Iterator[Config]:
        """By turns: new tiles can gain the most, and new warps alone are the surest to be right."""
        kept = {name: self.start[name] for name in self.inherited}
        for pair in itertools.zip_longest(self._tile_guesses(), self._option_guesses()):
            yield from (guess | kept for guess in pair if guess)
        yield from self._tile_guesses() if kept else ()

    def _tile_guesses(self) -> Iterator[Config]:
        """Good tiles lie several steps from bad ones, with worse ones between, so begin from what is known to work."""
        roles, tiles = self.anatomy.rows_columns_depth, [name for name in self.anatomy.tiles if name in self.start]
        if roles and set(roles) <= self.start.keys():
            for rows, columns, depth_bytes, warps, stages in _MATMUL_SHAPES:
                sizes = dict(zip(roles, (rows, columns, depth_bytes // self.element_bytes), strict=True))
                yield self.start | sizes | {"num_warps": warps, "num_stages": stages}
        elif tiles and self.anatomy.has_dot:
            for sizes_in_order, warps in (((128, 64), 8), ((64, 64), 4), ((128, 128), 8)):
                yield (
                    self.start | dict(zip(tiles, sizes_in_order, strict=False)) | {"num_warps": warps, "num_stages": 3}
                )
        elif len(tiles) == 1:
            width = max(self.fixed_blocks.values(), default=1)
            for warps in (4, 8):
                for elements in _ELEMENTS_PER_THREAD:
                    size = max(1, 32 * warps * elements // width)
                    yield self.start | {tiles[0]: 1 << size.bit_length() - 1, "num_warps": warps}
        elif tiles:
            for size in (64, 32, 128):
                yield self.start | dict.fromkeys(tiles, size) | {"num_warps": 8 if size > 64 else 4}

    def _option_guesses(self) -> Iterator[Config]:
        sizes = [*self.fixed_blocks.values(), *(self.start[name] for name in self.anatomy.tiles if name in self.start)]
        elements = max(1, math.prod(sorted(sizes)[-2:]))
        ideal = elements / 32 / _ELEMENTS_PER_THREAD_OF_A_WHOLE_BLOCK if sizes else self.start["num_warps"]
        # Tensor cores are fed by groups of four warps, whatever the block.
        ideal = min(max(ideal, 3), 6) if self.anatomy.has_dot else ideal
        warps = [{"num_warps": n} for n in sorted(_WARPS, key=lambda n: abs(math.log(n / ideal)))]
        stages = [{"num_stages": n} for n in (4, 2, 3, 5, 1) if self.is_staged]
        yield from (self.start | change for change in (*warps[:2], *stages[:2], *warps[2:], *stages[2:]))

    def neighbours(self, config: Config) -> Iterator[Config]:
        kept = [name for name in self.inherited if config[name] == self.start[name]]
        tiles = [name for name in self.anatomy.tiles if name in config and name not in kept]
        if self.is_staged:
            yield config | {"num_stages": config["num_stages"] + 1}
        for name in (*tiles, "num_warps"):
            yield config | {name: config[name] * 2}
        for name in tiles:
            yield config | {name: config[name] * 2, "num_warps": config["num_warps"] * 2}
        for name in (*tiles, "num_warps"):
            yield config | {name: config[name] // 2}
        if self.is_staged:
            yield config | {"num_stages": config["num_stages"] - 1}

    def allows(self, config: Config) -> bool:
        """False for what cannot compile or is sure to spill, which would only cost a compile to find out."""
        most_stages = max(6, self.start["num_stages"])
        if config["num_warps"] not in _WARPS or not 1 <= config["num_stages"] <= most_stages or config == self.start:
            return False
        smallest = 16 if self.anatomy.has_dot else 1
        changed = [name for name in self.anatomy.tiles if config.get(name) != self.start.get(name)]
        if any(not smallest <= config[name] <= self.largest_tile.get(name, _LARGEST_TILE_ELEMENTS) for name in changed):
            return False
        # The start does run, so what asks no more than it does is allowed, however much that is.
        if self._staged_bytes(config) > max(self.shared_bytes, self._staged_bytes(self.start)):
            return False
        return not changed or self._register_load(config) <= max(1, self._register_load(self.start))

    def _product_sizes(self, config: Config) -> list[int]:
        sizes, roles = {**self.fixed_blocks, **config}, self.anatomy.rows_columns_depth or ()
        return [sizes[role] for role in roles] if set(roles) <= sizes.keys() else []

    def _staged_bytes(self, config: Config) -> int:
        rows, columns, depth = self._product_sizes(config) or (0, 0, 0)
        return (rows + columns) * depth * self.element_bytes * config["num_stages"]

    def _register_load(self, config: Config) -> float:
        """Above 1 it spills."""
        threads = 32 * config["num_warps"]
        if sizes := self._product_sizes(config):
            return sizes[0] * sizes[1] / min(128 * threads, 128 * 256)
        return max((config[name] for name in self.anatomy.tiles if name in config), default=1) / (64 * threads)
