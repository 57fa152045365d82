"""Statistics of rows that are too long for one block's registers."""

from typing import Any

from pytest_kernelpro.structure.codegen.body import NEUTRAL, Body, reduced
from pytest_kernelpro.structure.codegen.reductions import Later


class LoopedBody(Body):
    """For rows too long for the registers: each statistic is a loop, and so is writing a result as long as the row."""

    def _loop(self) -> Any:
        return self.scope(
            "for start in range(0, width, COLUMNS):",
            "column = (start + tl.arange(0, COLUMNS)[None, :]).to(tl.int64)",
            "in_row = column < width",
        )

    def _running(self, name: str, kind: str) -> str:
        running = self.names.fresh(name)
        self.write(f"{running} = tl.full((ROWS, COLUMNS), {NEUTRAL[kind]}, tl.float32)")
        return running

    def reduce(self, kind: str, value: Later, name: str) -> str:
        running = self._running("partial", kind)
        with self._loop():
            new = self.masked(kind, value)
            self.write(f"{running} += {new}" if kind == "sum" else f"{running} = _{kind}imum({running}, {new})")
        return self.assign(name, reduced(kind, running, 1))

    def softmax_terms(self, value: Later) -> tuple[str, str]:
        """In one loop. Each lane has a peak of its own, so that threads need not meet until the end."""
        highest, running = self.names.fresh("highest"), self.names.fresh("partial")
        self.write(
            f'{highest} = tl.full((ROWS, (COLUMNS + 7) // 8), float("-inf"), tl.float32)',
            f"{running} = tl.zeros_like({highest})",
        )
        with self._loop():
            self.write(f"{highest}, {running} = _add_exponentials({highest}, {running}, {self.masked('max', value)})")
        peak = self.assign("peak", f"_finite(tl.max({highest}, 1, keep_dims=True))")
        return peak, self.assign("total", reduced("sum", f"{running} * tl.exp({highest} - {peak})", 1))

    def store_outputs(self) -> None:
        region = self.region
        long = [node for node in region.outputs if set(region.spanned(node, region.frames[node])) & set(region.reduced)]
        for node in region.outputs:
            if node not in long:
                self.store(node)
        if long:
            with self._loop():
                for node in long:
                    self.store(node)


class SplitBody(Body):
    """Several blocks each keep a chunk of one long row in registers, and share their statistics through memory."""

    exchanges = 0

    def _exchange(self, *values: str) -> list[str]:
        stage, self.exchanges = self.exchanges, self.exchanges + 1
        names = [self.names.fresh("parts") for _ in range(2)]
        places = f"partials + (row * EXCHANGES + {stage}) * 2 * chunks, counters + 1 + row * EXCHANGES + {stage}"
        self.write(f"{', '.join(names)} = _exchange({values[0]}, {values[-1]}, {places}, chunk, chunks, CHUNKS)")
        return names

    def reduce(self, kind: str, value: Later, name: str) -> str:
        parts, _ = self._exchange(super().reduce(kind, value, "own"))
        return self.assign(name, reduced(kind, f"tl.where(is_chunk, {parts}, {NEUTRAL[kind]})", None))

    def softmax_terms(self, value: Later) -> tuple[str, str]:
        values = self.assign("values", self.masked("max", value))
        highest = self.assign("highest", f"tl.max({values}, 1, keep_dims=True)")
        own = self.assign("own", reduced("sum", f"tl.exp({values} - _finite({highest}))", 1))
        peaks, totals = self._exchange(highest, own)
        peak = self.assign("peak", f'_finite(tl.max(tl.where(is_chunk, {peaks}, float("-inf"))))')
        return peak, self.assign(
            "total", reduced("sum", f"tl.where(is_chunk, {totals} * tl.exp({peaks} - {peak}), 0.0)", None)
        )
