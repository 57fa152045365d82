"""Changing a Triton kernel's settings where it is defined: in its autotune list, or by one more decorator."""

import ast
from collections.abc import Collection
from typing import Any

from pytest_kernelpro.capture.frontends.launch_site import LaunchSite
from pytest_kernelpro.errors import ProposerError
from pytest_kernelpro.proposers.launch_guard import Guard, Reach, Visible, literal
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.scope import bindings, contains, loads
from pytest_kernelpro.proposers.source_edits import Edits, parse
from pytest_kernelpro.proposers.triton_knobs import DEFAULTS, Anatomy, Config

# What `triton.Config` takes beside the kernel's constants, where the default need not be written.
_CONFIG_DEFAULTS = {"num_ctas": 1, "maxnreg": None, "ir_override": None}


class _Definition:
    def __init__(self, problem: Problem, site: LaunchSite) -> None:
        if site.kernel_file not in problem.sources:
            raise ProposerError(f"{site.kernel} is defined in {site.kernel_file}, which is not among its sources")
        self.tree = parse(problem.sources[site.kernel_file])
        named = [n for n in ast.walk(self.tree) if isinstance(n, ast.FunctionDef) and n.name == site.kernel]
        decorated = [function for function in named if function.decorator_list]
        if not decorated:
            raise ProposerError(f"{site.kernel} is not defined with a decorator in {site.kernel_file}")
        self.function = min(decorated, key=lambda f: abs(f.decorator_list[0].lineno - site.kernel_line))
        self.decorators = self.function.decorator_list

    def triton(self, edits: Edits, name: str) -> str:
        if not any(ast.unparse(decorator).startswith("triton.") for decorator in self.decorators):
            edits.add_import("triton")
        return f"triton.{name}"


class AutotunedLaunch:
    """A kernel under `@triton.autotune`, which gets one more configuration to choose from."""

    def __init__(self, problem: Problem, site: LaunchSite, anatomy: Anatomy) -> None:
        self.path, self._problem, self._site, self._anatomy = site.kernel_file, problem, site, anatomy
        self._definition = _Definition(problem, site)
        # A second configuration would set off trials, which a kernel that writes in place does not survive.
        if len(site.configs) < 2 or site.has_config_hook:
            raise ProposerError(f"{site.kernel} has only one autotune configuration, or they have hooks")
        self._decorator_index, self._configs = self._find_configs()
        picked = next((c for c in site.configs if all(site.ran.get(k, v) == v for k, v in c.items())), site.configs[0])
        if not all(value is None or type(value) in (bool, int, float, str) for value in picked.values()):
            raise ProposerError(f"the autotune configurations of {site.kernel} hold more than numbers and strings")
        if any(name in site.set_by_heuristics for name in picked):
            raise ProposerError(f"a heuristic overrules the autotune configurations of {site.kernel}")
        self.start: Config = DEFAULTS | {k: v for k, v in picked.items() if (k, v) not in _CONFIG_DEFAULTS.items()}
        # A configuration serves every size, with no guard. Without masks, a larger tile could overrun.
        tiles = [] if anatomy.fully_masked and problem.sizes_vary else [t for t in anatomy.tiles if t in picked]
        self.largest_tile = {name: max(config.get(name, 0) for config in site.configs) for name in tiles}

    def _find_configs(self) -> tuple[int, ast.expr]:
        for index, decorator in enumerate(self._definition.decorators):
            if isinstance(decorator, ast.Call):
                named = [word.value for word in decorator.keywords if word.arg == "configs"]
                first = decorator.args[:1] if ast.unparse(decorator.func).endswith("autotune") else []
                if (found := named or first) and not isinstance(found[0], ast.Starred):
                    return index, found[0]
        raise ProposerError(f"no decorator of {self._site.kernel} is given its autotune configurations")

    def holds(self, config: Config) -> bool:
        """Whether the autotuner can choose these settings already."""
        is_staged = (self._anatomy.has_dot and self._anatomy.has_loop) or "num_stages" in self._site.parameters
        knobs = [knob for knob in self.start if knob != "num_stages" or is_staged]
        return any(all((DEFAULTS | held).get(k) == config.get(k) for k in knobs) for held in self._site.configs)

    def rewrite(self, config: Config) -> str:
        edits = Edits(self._problem.sources[self.path])
        self.edit(edits, config, Reach.SIMILAR)
        return edits.result()

    def edit(self, edits: Edits, config: Config, reach: Reach) -> None:
        own = {knob: config.get(knob, value) for knob, value in self.start.items()}
        if self.holds(own):
            return
        # PyTorch works out the grid of each listed configuration beforehand, so none can be forced on it.
        if reach is Reach.SIMILAR or self._site.through_torch or not self._site.arguments:
            self._add(edits, own)
            return
        # A list has no guard, so the calls that are let in get the configuration outright.
        names = dict.fromkeys(name for held in (own, *self._site.configs) for name in held)
        whole: dict[str, Any] = {name: own.get(name, _CONFIG_DEFAULTS.get(name)) for name in names}
        forced = {name: value for name, value in whole.items() if any(c.get(name) != value for c in self._site.configs)}
        hidden = (*names, *self._site.set_by_heuristics)
        override = _Override(self._problem, self._site, self._anatomy, self._definition, hidden)
        override.write(edits, forced, config, reach, above=self._decorator_index + 1)

    def _add(self, edits: Edits, config: Config) -> None:
        configs = self._own_list() or self._configs
        options = [name for name in (*DEFAULTS, *_CONFIG_DEFAULTS) if name in config]
        constants = ", ".join(f'"{name}": {literal(value)}' for name, value in config.items() if name not in options)
        arguments = ", ".join([f"{{{constants}}}", *(f"{name}={literal(config[name])}" for name in options)])
        makers = (ast.unparse(node.func) for node in ast.walk(configs) if isinstance(node, ast.Call))
        maker = next((name for name in makers if name.rpartition(".")[2] == "Config"), None)
        new = f"{maker or self._definition.triton(edits, 'Config')}({arguments})"
        if isinstance(configs, ast.List | ast.Tuple) and configs.elts:
            edits.append_item(configs.elts[-1], new)
        elif isinstance(configs, ast.ListComp):
            edits.surround(configs, "", f" + [{new}]")
        elif isinstance(configs, ast.IfExp | ast.BoolOp):
            edits.surround(configs, "[*(", f"), {new}]")
        else:
            edits.surround(configs, "[*", f", {new}]")

    def _own_list(self) -> ast.expr | None:
        """The list behind a name that nothing else uses."""
        if not isinstance(self._configs, ast.Name):
            return None
        tree, name = self._definition.tree, self._configs.id
        values = [binding.value for statement in tree.body for binding in bindings(statement) if name in binding.names]
        mentions = sum(isinstance(node, ast.Name) and node.id == name for node in ast.walk(tree))
        return values[0] if mentions == 2 and values and isinstance(values[0], ast.List) else None


class OverriddenLaunch:
    """Settings that no edit of the call or of a list can reach. An innermost heuristic has the last word on them."""

    def __init__(self, problem: Problem, site: LaunchSite, anatomy: Anatomy, taken: Collection[str] = ()) -> None:
        self.path, self._definition = site.kernel_file, _Definition(problem, site)
        if not site.arguments:
            raise ProposerError(f"{site.kernel} is given no tensor to guard new settings by")
        if len(self._definition.decorators) == 1 and (site.through_torch or self._must_stay_bare()):
            raise ProposerError(f"{site.kernel} is used in a way that allows no `@triton.heuristics` on it")
        # The others were computed from the old size, by a hook, a heuristic or the grid.
        tiles = [
            tile
            for tile in anatomy.tiles
            if site.is_imposed(tile) and not site.has_config_hook and tile not in site.read_by_heuristics
            if tile not in anatomy.program_tiles or tile in site.read_by_grid
        ]
        settings = DEFAULTS | site.settings
        self.start: Config = {knob: settings[knob] for knob in (*tiles, *DEFAULTS) if knob not in taken}
        self.largest_tile: dict[str, int] = {}
        autotuned = [name for config in site.configs for name in config] if len(site.configs) > 1 else []
        self._override = _Override(problem, site, anatomy, self._definition, autotuned)

    def _must_stay_bare(self) -> bool:
        """Another kernel calls it, PyTorch wraps it, or an attribute of the JIT function is read."""
        uses = [use for use in loads(self._definition.tree) if use.id == self._definition.function.name]
        for node in ast.walk(self._definition.tree):
            if isinstance(node, ast.Attribute) and node.value in uses and node.attr != "run":
                return True
            if isinstance(node, ast.Call):
                is_wrapped = ast.unparse(node.func).endswith("_triton") and any(each in uses for each in node.args)
                if is_wrapped or node.func in uses:
                    return True
        return False

    def edit(self, edits: Edits, config: Config, reach: Reach) -> None:
        if changed := {knob: config[knob] for knob, old in self.start.items() if config.get(knob, old) != old}:
            self._override.write(edits, changed, config, reach, above=-1)


class _Override:
    """Writes a guard function, and a `@triton.heuristics` that sets values where that holds."""

    def __init__(
        self, problem: Problem, site: LaunchSite, anatomy: Anatomy, definition: _Definition, hidden: Collection[str]
    ) -> None:
        """The guard cannot rely on the `hidden` constants."""
        self._problem, self._site, self._anatomy = problem, site, anatomy
        self._definition, self._hidden = definition, hidden

    def write(self, edits: Edits, forced: Config, config: Config, reach: Reach, above: int) -> None:
        definition, site = self._definition, self._site
        name = edits.new_name(f"_is_tuned_{site.kernel.strip('_')}", definition.tree)
        tensors = {self._argument(parameter): tensor for parameter, tensor in site.arguments.items()}
        # Heuristics run in turn, so a later one sees the forced values already.
        readable = [each for each in (*site.ran, *site.given) if each not in (*self._hidden, *forced)]
        constants = {each: self._argument(each) for each in readable}
        visible = Visible(tensors, frozenset(tensors), constants, site.kernel_imports_torch)
        values = site.values | site.ran | config
        guard = Guard(self._problem, site, self._anatomy, visible, values, rounds_down=True)
        body = [f"    {line}" for line in guard.lines("return", forced, reach, "    ")]
        outermost = next(statement for statement in definition.tree.body if contains(statement, definition.function))
        edits.insert_before(outermost, [f"def {name}(args):", *body, "", ""], above_comments=True)

        rules = [
            f'    "{knob}": lambda args: {literal(value)} if {name}(args) else {self._earlier(knob)},'
            for knob, value in forced.items()
        ]
        lines, below = [f"@{definition.triton(edits, 'heuristics')}({{", *rules, "})"], definition.decorators[above]
        edits.insert_at_line(below.lineno, [edits.indent_of(below) + line for line in lines])

    def _argument(self, parameter: str) -> str:
        """Triton leaves out an argument that takes its default."""
        signature = self._definition.function.args
        required = [each.arg for each in signature.args[: len(signature.args) - len(signature.defaults)]]
        return f'args["{parameter}"]' if parameter in required else f'args.get("{parameter}")'

    def _earlier(self, knob: str) -> str:
        signature = self._definition.function.args
        names = [each.arg for each in signature.args]
        defaults = dict(zip(reversed(names), map(ast.unparse, reversed(signature.defaults)), strict=False))
        if knob in names and knob not in defaults:
            return f'args["{knob}"]'
        return f'args.get("{knob}", {defaults.get(knob, (DEFAULTS | _CONFIG_DEFAULTS).get(knob))})'
