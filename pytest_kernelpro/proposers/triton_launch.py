"""Rewriting a Triton launch to use other settings, for the inputs that they were tuned on and no others."""

import ast

from pytest_kernelpro.capture.frontends.launch_site import LaunchSite
from pytest_kernelpro.errors import ProposerError
from pytest_kernelpro.proposers.launch_call import LaunchCall
from pytest_kernelpro.proposers.launch_guard import Guard, Reach
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.scope import end_of, start_of
from pytest_kernelpro.proposers.source_edits import Edits
from pytest_kernelpro.proposers.tile_uses import TileUses, uses_of_tile
from pytest_kernelpro.proposers.triton_decorators import AutotunedLaunch
from pytest_kernelpro.proposers.triton_knobs import DEFAULTS, Anatomy, Config

__all__ = ["AutotunedLaunch", "DirectLaunch"]


class DirectLaunch:
    """The settings that the call itself decides, as in `kernel[grid](..., BLOCK=64)`."""

    def __init__(self, problem: Problem, site: LaunchSite, anatomy: Anatomy) -> None:
        if site.file not in problem.sources:
            raise ProposerError(f"{site.kernel} is launched in {site.file}, which is not among its sources")
        self.path, self._problem, self._site, self._anatomy = site.file, problem, site, anatomy
        self._call = LaunchCall(problem.sources[site.file], site)
        if not self._call.visible_at(self._call.statement).tensors:
            raise ProposerError(f"no tensor is at hand before the launch of {site.kernel} to guard new settings by")
        settings = DEFAULTS | site.settings
        self._uses = {
            knob: uses for knob in (*anatomy.tiles, *DEFAULTS) if knob in settings and (uses := self._find_uses(knob))
        }
        self.start: Config = {knob: settings[knob] for knob in self._uses}
        self.largest_tile: dict[str, int] = {}
        self.inherited = tuple(tile for tile in anatomy.tiles if tile in self.start and self._call.is_inherited(tile))

    def _find_uses(self, knob: str) -> TileUses | None:
        call, site = self._call, self._site
        if site.is_imposed(knob):
            return None
        if knob in site.given and knob not in call.arguments:
            is_positional = knob in site.parameters[: site.positional_count]
            is_default = site.through_torch and knob in DEFAULTS
            if is_positional or not (call.unpacked or is_default):
                return None  # it comes in a `*sequence`, or a wrapper adds it
        if knob in DEFAULTS:
            return TileUses((), call.statement)
        uses = uses_of_tile(call, knob, self._anatomy, is_verified_alone=not self._problem.sizes_vary)
        can_precede = uses and Edits(self._problem.sources[self.path]).starts_line(uses.first)
        return uses if uses and can_precede and call.visible_at(uses.first).tensors else None

    def rewrite(self, config: Config) -> str:
        edits = Edits(self._problem.sources[self.path])
        self.edit(edits, config, Reach.SIMILAR)
        return edits.result()

    def edit(self, edits: Edits, config: Config, reach: Reach) -> None:
        call = self._call
        changed = {knob: config[knob] for knob, old in self.start.items() if config.get(knob, old) != old}
        if not changed:
            return
        first = min((self._uses[knob].first for knob in changed), key=start_of)
        flag = edits.new_name("tuned", call.scope.node)
        rounds_down = any(isinstance(node, ast.FloorDiv) for node in ast.walk(call.scope.node))
        values = self._site.values | self._site.ran
        guard = Guard(self._problem, self._site, self._anatomy, call.visible_at(first), values, rounds_down)
        edits.insert_before(
            first, guard.lines(f"{flag} =", changed, reach, edits.indent_of(first)), above_comments=True
        )
        for knob, value in changed.items():
            if knob in call.arguments:
                self._replace(edits, knob, value, flag)
        if missing := {knob: value for knob, value in changed.items() if knob not in call.arguments}:
            (self._merge if call.unpacked else self._append)(edits, missing, flag)

    def _replace(self, edits: Edits, knob: str, value: int, flag: str) -> None:
        argument, uses = self._call.arguments[knob], self._uses[knob]
        if not uses.places:
            edits.surround(argument, f"{value} if {flag} else ", "")
            return
        old = ast.unparse(argument)
        wanted = old if isinstance(argument, ast.Name) else knob
        name = edits.new_name(f"tuned_{wanted}" if wanted.islower() else wanted.lower(), self._call.scope.node)
        edits.insert_before(uses.first, [f"{name} = {value} if {flag} else {old}"], above_comments=True)
        for place in (argument, *uses.places):
            edits.replace(place, name)

    def _items(self) -> list[ast.expr | ast.keyword]:
        return sorted([*self._call.node.args, *self._call.node.keywords], key=end_of)

    def _append(self, edits: Edits, settings: Config, flag: str) -> None:
        for knob, value in settings.items():
            edits.append_item(self._items()[-1], f"{knob}={value} if {flag} else {self.start[knob]}")

    def _merge(self, edits: Edits, settings: Config, flag: str) -> None:
        """Any `**options` may hold the keyword on some call, and to give it twice is an error."""
        pairs = ", ".join(f'"{knob}": {value}' for knob, value in settings.items())
        *earlier, last = self._call.unpacked
        if not earlier and isinstance(last.value, ast.Name):
            edits.replace(last.value, f"({{**{last.value.id}, {pairs}}} if {flag} else {last.value.id})")
            return
        items = self._items()
        for word in earlier:
            edits.remove_item(word, items[items.index(word) + 1])
        merged = [f"**{_as_operand(edits, word.value)}" for word in self._call.unpacked]
        edits.replace(last.value, f"{{{', '.join(merged)}, **({{{pairs}}} if {flag} else {{}})}}")


def _as_operand(edits: Edits, node: ast.expr) -> str:
    text = edits.text_of(node)
    return f"({text})" if isinstance(node, ast.IfExp | ast.BoolOp | ast.NamedExpr) else text
