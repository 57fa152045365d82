"""Instructions, and the loops that they form. Shared by every instruction set."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from pytest_kernelpro.model import Evidence, Location

_NOT_THE_USERS = re.compile(
    r"/triton/language/|/cuda[^/]*/.*include/|^/usr/(include|lib)/|/torch/include/|/torch/_inductor/"
)


@dataclass(frozen=True, eq=False)
class Instruction:
    opcode: str
    operands: str
    location: Location | None = None
    # Positions in the listing that it can jump to.
    targets: tuple[int, ...] = ()
    falls_through: bool = True
    # `location`, then the calls that it was inlined through. It tells two uses of one helper apart.
    site: tuple[Location, ...] = ()
    # The predicate that it runs under, in SASS.
    guard: str = ""

    @cached_property
    def stem(self) -> str:
        return self.opcode.partition(".")[0]


def is_users_file(path: str) -> bool:
    return not _NOT_THE_USERS.search(path)


def users_places(chain: Sequence[Location]) -> tuple[Location, ...]:
    """Of a line and the calls that it was inlined through, those that the user can open."""
    return tuple([place for place in chain if is_users_file(place.path)] or chain[-1:])


def source_loops(loops: Iterable[Iterable[Instruction]]) -> int:
    """Loops that share a source line are copies of one. With no line table, each counts."""
    groups: list[set[tuple[Location, ...]]] = []
    for loop in loops:
        sites = {instruction.site for instruction in loop if instruction.site}
        merged = sites.union(*(group for group in groups if group & sites))
        groups = [*(group for group in groups if not group & merged), merged]
    return len(groups)


def evidence_of(instructions: Sequence[Instruction], where: str = "") -> Evidence:
    """The commonest opcodes among them, and the source line that most come from."""
    opcodes = Counter(instruction.opcode for instruction in instructions).most_common(3)
    lines = Counter(instruction.location for instruction in instructions if instruction.location).most_common(1)
    text = ", ".join(f"{count} {opcode}" for opcode, count in opcodes)
    return Evidence(f"{text} {where}".strip(), lines[0][0] if lines else None)


def instruction_mix(instructions: Iterable[Instruction]) -> dict[str, int]:
    counts = Counter(instruction.stem for instruction in instructions).most_common()
    # A handful of tensor-core instructions can be nearly all of a kernel's work.
    return {stem: count for rank, (stem, count) in enumerate(counts) if rank < 12 or stem.endswith("MMA")}


class ControlFlow:
    """The basic blocks that `entry` reaches. A block is named by the position of its first instruction."""

    def __init__(self, listing: Sequence[Instruction], entry: int = 0) -> None:
        import networkx

        starts = {entry}
        for position, instruction in enumerate(listing):
            if instruction.targets or not instruction.falls_through:
                starts.update(instruction.targets, [position + 1])
        ordered = sorted(start for start in starts if start < len(listing))
        self.blocks = {start: listing[start:end] for start, end in zip(ordered, [*ordered[1:], None], strict=True)}
        graph = networkx.DiGraph()
        graph.add_nodes_from(ordered)
        for start, block in self.blocks.items():
            following = [start + len(block)] if block[-1].falls_through else []
            graph.add_edges_from((start, to) for to in (*block[-1].targets, *following) if to in self.blocks)
        self.entry = entry
        self.graph = graph.subgraph({entry, *networkx.descendants(graph, entry)}).copy()
        self._dominator_tree = networkx.DiGraph()
        self._dominator_tree.add_node(entry)
        dominators = networkx.immediate_dominators(self.graph, entry)
        self._dominator_tree.add_edges_from((above, block) for block, above in dominators.items() if block != entry)
        self._visit_order = {
            node: at for at, node in enumerate(networkx.dfs_preorder_nodes(self._dominator_tree, entry))
        }
        self._subtree_size: dict[int, int] = {}
        for node in reversed(self._visit_order):
            self._subtree_size[node] = 1 + sum(self._subtree_size[child] for child in self._dominator_tree[node])
        self._preorder = list(self._visit_order)

    def dominated_by(self, block: int) -> list[int]:
        first = self._visit_order[block]
        return self._preorder[first : first + self._subtree_size[block]]

    def dominates(self, above: int, block: int) -> bool:
        return 0 <= self._visit_order[block] - self._visit_order[above] < self._subtree_size[above]

    def dominators_of(self, block: int) -> Iterator[int]:
        """Itself first, and the entry last."""
        above: int | None = block
        while above is not None:
            yield above
            above = next(iter(self._dominator_tree.pred[above]), None)

    def branch_arms(self) -> list[int]:
        """Blocks that only one side of a branch leads to."""
        arms = []
        for block in self.graph:
            ways_in = [before for before in self.graph.pred[block] if not self.dominates(block, before)]
            if len(ways_in) == 1 and self.graph.out_degree(ways_in[0]) > 1:
                arms.append(block)
        return arms

    def reachable_without(self, avoided: set[int], start: int | None = None) -> set[int]:
        reached, waiting = set(), [self.entry if start is None else start]
        while waiting:
            block = waiting.pop()
            if block not in reached and block not in avoided:
                reached.add(block)
                waiting.extend(self.graph[block])
        return reached

    def loops(self) -> list[set[int]]:
        """The natural loops, smallest first."""
        bodies: dict[int, set[int]] = {}
        for latch, header in self.graph.edges:
            if self.dominates(header, latch):
                body, waiting = bodies.setdefault(header, {header}), [latch]
                while waiting:
                    if (block := waiting.pop()) not in body:
                        body.add(block)
                        waiting.extend(self.graph.pred[block])
        return sorted(bodies.values(), key=lambda body: (len(body), min(body)))

    def instructions(self, blocks: Iterable[int]) -> list[Instruction]:
        return [instruction for block in sorted(blocks) for instruction in self.blocks[block]]
