"""Rows of a backward pass, whose kernel also adds up a weight's gradient over all the rows."""

import math

import torch
from torch.fx import Node

from pytest_kernelpro.structure.codegen.body import Body
from pytest_kernelpro.structure.codegen.fused import Frame
from pytest_kernelpro.structure.codegen.launcher import as_tuple
from pytest_kernelpro.structure.codegen.reductions import reduction_of
from pytest_kernelpro.structure.codegen.region import Config, MayJoin, Region, render
from pytest_kernelpro.structure.graph import example, is_tensor, operator_of, shape_of
from pytest_kernelpro.structure.patterns.rows import Rows
from pytest_kernelpro.structure.python_text import Names

# A block keeps each total in its registers, beside the row.
_WIDEST = 16384


def _summed_rows(node: Node) -> tuple[int, ...]:
    """The dimensions of a sum over the first few, and not over all."""
    found = reduction_of(node) if operator_of(node) == "sum" else None
    is_leading = found and found.dims[-1] == len(found.dims) - 1 < len(shape_of(found.source)) - 1
    return found.dims if found and is_leading else ()


class RowsWithTotals(Rows):
    reserved = (*Rows.reserved, "first")

    def __init__(self, anchor: Node) -> None:
        self._totals: list[Node] = []
        super().__init__(anchor)

    @classmethod
    def around(cls, node: Node) -> Region | None:
        return None if _summed_rows(node) else super().around(node)

    @property
    def stored(self) -> list[Node]:
        return [node for node in self.outputs if node not in map(self._with_its_cast, self._totals)]

    def _with_its_cast(self, total: Node) -> Node:
        return next((user for user in total.users if user in self.members), total)

    def _frame_after(self, node: Node) -> Frame | None:
        """A total is complete only once all blocks have ended."""
        return None if set(self._totals) & set(node.all_input_nodes) else super()._frame_after(node)

    def grow_backward(self, may_join: MayJoin) -> bool:
        """A statistic of other rows too, as where one norm follows another."""
        if super().grow_backward(may_join):
            return True
        for source, frame in list(self.wanted()) if self.may_hold_rows() else ():
            found = reduction_of(source) if source not in self.members and frame == self.whole else None
            is_alike = found and found.dims == self.reduced and self._is_whole(found.source)
            if is_alike and self._take(source, frame, may_join):
                return True
        return False

    def grow(self, may_join: MayJoin) -> None:
        super().grow(may_join)
        for node in list(self.nodes[0].graph.nodes):
            if node not in self.members and _summed_rows(node) and may_join({*self.members, node}):
                self._take_total(node, may_join)

    def _take_total(self, node: Node, may_join: MayJoin) -> None:
        source, rest = node.all_input_nodes[0], self.whole[len(_summed_rows(node)) :]
        known = dict(self.wanted()) | self.frames
        is_whole = source in known and self.covers(source, known[source])
        if not is_whole or self.reduced not in ((), rest) or math.prod(self.sizes[dim] for dim in rest) > _WIDEST:
            return
        reduced, self.reduced = self.reduced, rest
        self._totals.append(node)
        if all(self.fits(each, frame) for each, frame in known.items()) and not self._has_halves:
            self.join(node, self.whole[-len(shape_of(node)) :])
            cast, *others = node.users
            if not others and operator_of(cast) == "to" and self.is_fusible(cast) and may_join({*self.members, cast}):
                self.join(cast, self.frames[node])
        else:
            self._totals.pop()
            self.reduced = reduced

    def configs(self) -> list[Config]:
        if not self._totals:
            return super().configs()
        settings = ((16, 3, 2), (16, 1, 4), (32, 2, 3), (8, 3, 2))
        return [dict(zip(("per_thread", "stages", "per_multiprocessor"), each, strict=True)) for each in settings]

    def own_source(self, name: str, config: Config, names: Names) -> str:
        if not self._totals:
            return super().own_source(name, config, names)
        common, body = self.common(name, names), Body(self, self.axes(row_mask="is_row"), names, "width", "in_row")
        totals = {node: names.fresh("running") for node in self._totals}
        for node, total in totals.items():
            body.given(node, total)
        # Ahead of the loop, whose loads bypass L1, so that all blocks would queue at the same few lines of L2.
        for node, frame in self.loaded():
            if is_tensor(node) and set(self.spanned(node, frame)) <= set(self.reduced):
                body.value(node, frame)
        weights = body.take_lines()
        body.compute_and_store()
        for node, total in totals.items():
            body.write(f"{total} += tl.where(is_row, {body.value(node.all_input_nodes[0], self.whole)}, 0.0)")
        parts, (sizes, _) = self.launch(body), self.sizes_from_operands(body)
        types = [example(self._with_its_cast(node)).dtype for node in totals]
        summed_in = types[0] if len(set(types)) == 1 else torch.float32
        for at, (node, dtype) in enumerate(zip(totals, types, strict=True)):
            shape = [sizes[dim] if dim in self.reduced else "1" for dim in self.frames[node]]
            steps = [f".view({as_tuple(shape)})" * (len(shape) > 1), f".to({dtype})" * (dtype != summed_in)]
            parts["result_of"][self._with_its_cast(node)] = f"partials[{at}]{''.join(steps)}"
        parts |= {"results": ", ".join(parts["result_of"][node] for node in self.results), "weights": weights}
        return render(
            "row_totals", **common, **parts, **config, totals=[*totals.values()], dtype=summed_in, widest=_WIDEST
        )
