"""Kinds of Triton launch, each a module with `run(x, bias)`, and the project that tunes and then watches them."""

import textwrap
from dataclasses import dataclass

# The block covers a row, so only warps can be tuned.
ROWS = """
def kernel(x_ptr, bias_ptr, y_ptr, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    row = tl.load(x_ptr + tl.program_id(0) * n + columns, mask=columns < n)
    if bias_ptr is not None:
        row += tl.load(bias_ptr + columns, mask=columns < n)
    tl.store(y_ptr + tl.program_id(0) * n + columns, row, mask=columns < n)
"""
TILES = """
def kernel(x_ptr, bias_ptr, y_ptr, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + index, tl.load(x_ptr + index, mask=index < n), mask=index < n)
"""
LOOP = """
def kernel(x_ptr, bias_ptr, y_ptr, n, BLOCK: tl.constexpr):
    for start in range(0, n, BLOCK):
        index = start + tl.arange(0, BLOCK)
        tl.store(y_ptr + index, tl.load(x_ptr + index, mask=index < n), mask=index < n)
"""
IMPORTS = "import functools\n\nimport torch\nimport triton\nimport triton.language as tl\n"
ROW_LAUNCH = "kernel[(len(x),)](x, bias, y, n, BLOCK=block)"
TILE_LAUNCH = 'kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, bias, y, x.numel())'
TWO_CONFIGS = "[triton.Config({}, num_warps=warps) for warps in (4, 8)]"


@dataclass(frozen=True)
class Case:
    body: str
    # What the first candidate launches, and what a small call does.
    tuned: dict
    before: dict | None
    reads: str
    kernel: str = ROWS
    decorators: str = ""
    helpers: str = ""
    alone: bool = False

    @property
    def source(self):
        body = (
            f"y, n = torch.empty_like(x), x.shape[-1]\nblock = triton.next_power_of_2(n)\n{textwrap.dedent(self.body)}"
        )
        kernel = f"{self.decorators}\n@triton.jit{self.kernel}"
        run = f"def run(x, bias):\n{textwrap.indent(body, '    ')}\n"
        return f"{IMPORTS}\n{textwrap.dedent(self.helpers)}\n{kernel}\n\n{run}"


def warps(body, reads, before=4, **others):
    return Case(body, {"num_warps": 1}, before and {"num_warps": before}, reads, **others)


def tile(body, reads, *, programs=64, **others):
    before = {"BLOCK": 128, "num_warps": 4, "grid": [8]}
    return Case(body, {"BLOCK": 1024, "grid": [programs]}, before, reads, kernel=TILES, **others)


def fixed_tile(body, **others):
    return Case(body, {"BLOCK": 128, "num_warps": 1}, {"num_warps": 4}, "num_warps=1 if tuned else 4", TILES, **others)


OVERRIDE = '"num_warps": lambda args: 1 if _is_tuned_kernel(args) else args.get("num_warps", 4)'
CASES = {
    "from_a_helper": warps(
        "count = settings(n)\nkernel[(len(x),)](x, bias, y, n, BLOCK=block, num_warps=count)",
        "num_warps=1 if tuned else count",
        before=8,
        helpers="def settings(n):\n    return 8",
    ),
    "empty_options": warps(
        "options = {}\nkernel[(len(x),)](x, bias, y, n, BLOCK=block, **options)",
        '**({**options, "num_warps": 1} if tuned else options)',
    ),
    "two_sets_of_options": warps(
        'first, second = {"num_warps": 2}, {"BLOCK": block}\nkernel[(len(x),)](x, bias, y, **first, n=n, **second)',
        '**{**first, **second, **({"num_warps": 1} if tuned else {})}',
        before=2,
    ),
    "starred": warps("given = (x, bias, y, n)\nkernel[(len(x),)](*given, block)", "num_warps=1 if tuned else 4"),
    "held_launcher": warps(
        "launch = kernel[(len(x),)]\nlaunch(x, bias, y, n, BLOCK=block)", "BLOCK=block, num_warps=1 if tuned else 4)"
    ),
    "forwarding_function": warps(
        "launch(kernel, (len(x),), x, bias, y, n, block)",
        "n, block, num_warps=1 if tuned else 4)",
        helpers="def launch(kernel, grid, *args, **kwargs):\n    kernel[grid](*args, **kwargs)",
    ),
    "wrapper_without_subscript": warps(
        ROW_LAUNCH,
        "num_warps=1 if tuned else 4",
        decorators="@Logged",
        helpers="""
        class Logged:
            def __init__(self, inner):
                self.inner = inner

            def __getitem__(self, grid):
                return lambda *args, **kwargs: self.inner.run(*args, grid=grid, warmup=False, **kwargs)
        """,
    ),
    "wrapper_that_decides": warps(
        ROW_LAUNCH,
        OVERRIDE,
        before=8,
        decorators="@Decided",
        helpers="""
        class Decided(triton.KernelInterface):
            def __init__(self, fn):
                self.fn = fn

            def run(self, *args, **kwargs):
                return self.fn.run(*args, num_warps=8, **kwargs)
        """,
    ),
    "wrap_triton": warps(
        "torch.library.wrap_triton(kernel)[(len(x),)](x, bias, y, n, BLOCK=block, num_warps=8)",
        "num_warps=1 if tuned else 8",
        before=8,
    ),
    "library_operator": warps(
        "operator(x, y, n, block)",
        "num_warps=1 if tuned else 4",
        helpers="""
        @torch.library.triton_op("cases::operator", mutates_args=["y"])
        def operator(x: torch.Tensor, y: torch.Tensor, n: int, block: int) -> None:
            torch.library.wrap_triton(kernel)[(len(x),)](x, None, y, n, block)
        """,
    ),
    "backward": warps(
        "Copy.apply(x.requires_grad_()).backward(y)",
        "num_warps=1 if tuned else 4",
        helpers="""
        class Copy(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.block = triton.next_power_of_2(x.shape[-1])
                return x.clone()

            @staticmethod
            def backward(ctx, dy):
                dx = torch.empty_like(dy)
                kernel[(len(dy),)](dy, None, dx, dy.shape[-1], ctx.block)
                return dx
        """,
    ),
    "another_thread": warps(
        f"def work():\n    {ROW_LAUNCH}\n\nThreadPoolExecutor().submit(work).result()",
        "num_warps=1 if tuned else 4",
        helpers="from concurrent.futures import ThreadPoolExecutor",
    ),
    "in_a_lambda": warps(f"(lambda: {ROW_LAUNCH})()", OVERRIDE),
    "one_of_several_kernels": warps(
        "chosen = kernel if n else None\nchosen[(len(x),)](x, bias, y, n, BLOCK=block)", OVERRIDE
    ),
    "warps_by_heuristic": warps(
        ROW_LAUNCH, OVERRIDE, before=8, decorators='@triton.heuristics({"num_warps": lambda args: 8})'
    ),
    "one_configuration": warps(
        ROW_LAUNCH, OVERRIDE, before=2, decorators="@triton.autotune([triton.Config({}, num_warps=2)], key=[])"
    ),
    "configurations_with_hooks": warps(
        ROW_LAUNCH,
        OVERRIDE,
        decorators="@triton.autotune([triton.Config({}, num_warps=w, pre_hook=len) for w in (4, 8)], key=[])",
    ),
    "list_comprehension": warps(
        ROW_LAUNCH,
        "(4, 8)] + [triton.Config({}, num_warps=1, num_stages=3)]",
        before=None,
        decorators=f'@triton.autotune(configs={TWO_CONFIGS}, key=["n"])',
    ),
    "list_from_a_function": warps(
        ROW_LAUNCH,
        "configs=[*configs(), triton.Config({}, num_warps=1, num_stages=3)]",
        before=None,
        decorators='@own_autotune(configs=configs(), key=["n"])',
        helpers=f"""
        class Own(triton.runtime.Autotuner):
            def run(self, *args, **kwargs):
                return super().run(*args, **kwargs)

        def own_autotune(configs, key):
            return lambda fn: Own(fn, fn.arg_names, configs, key, None, None)

        def configs():
            return {TWO_CONFIGS}
        """,
    ),
    "tile_in_the_grid": tile(
        "TILE = 128\ncount = triton.cdiv(x.numel(), TILE)\nkernel[(count,)](x, bias, y, x.numel(), TILE)\nreturn TILE",
        "tile = 1024 if tuned else TILE\n+    count = triton.cdiv(x.numel(), tile)",
    ),
    "tile_as_a_number": tile(
        "kernel[(triton.cdiv(x.numel(), 128),)](x, bias, y, x.numel(), 128)", "= 1024 if tuned else 128", alone=True
    ),
    "tile_in_options": tile(
        'options = {"BLOCK": 128}\n' + TILE_LAUNCH.replace("x.numel())", "x.numel(), **options)"),
        '{**options, "BLOCK": 1024}',
    ),
    "tile_by_heuristic": tile(
        TILE_LAUNCH,
        '"BLOCK": lambda args: 1024 if _is_tuned_kernel(args) else args["BLOCK"]',
        decorators='@triton.heuristics({"BLOCK": lambda args: 128})',
    ),
    "tile_that_other_code_reads": fixed_tile(
        "TILE = 128\nkernel[(triton.cdiv(x.numel(), TILE),)](x, bias, y, x.numel(), TILE)\nreturn TILE", alone=True
    ),
    "tile_whose_grid_is_shared": fixed_tile(
        "TILE = 128\ngrid = (triton.cdiv(x.numel(), TILE),)\nkernel[grid](x, bias, y, x.numel(), TILE)\nreturn grid"
    ),
    "tile_that_the_grid_hides": fixed_tile("kernel[(x.numel() >> 7,)](x, bias, y, x.numel(), 128)"),
    "tile_from_the_caller": fixed_tile(
        "chunked(x, y, 128)",
        helpers="def chunked(x, y, size):\n    kernel[(triton.cdiv(x.numel(), size),)](x, None, y, x.numel(), size)",
    ),
    "large_tile": Case(
        "TILE = 16384\nkernel[(1,)](x, bias, y, x.numel(), TILE)\nreturn TILE",
        {"BLOCK": 16384, "num_warps": 16},
        {"num_warps": 4},
        "num_warps=16 if tuned else 4",
        LOOP,
        alone=True,
    ),
}

# Has the tuner propose for a call's launches, and notes what Triton compiles and launches.
CONFTEST = """
import dataclasses, os, pathlib, pytest
from pytest_kernelpro.capture.frontends import triton_adapter
from pytest_kernelpro.capture.frontends.launch_site import site_of
from pytest_kernelpro.model import Profile
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.tuner import Tuner
from pytest_kernelpro.search.tree import Evaluation, Tree

def problem_of(sites, alone=False):
    name = os.path.relpath
    sites = tuple(dataclasses.replace(s, file=name(s.file), kernel_file=name(s.kernel_file)) for s in sites)
    sources = {file: pathlib.Path(file).read_text() for s in sites for file in (s.file, s.kernel_file)}
    profile = Profile("k", "H100", 1, ())
    return Problem(pathlib.Path(), "k", sources, None, (), "sm_90", profile, sites, sizes_vary=not alone)

def narrowings(tuner, proposal):
    return [proposal.diff, *narrowings(tuner, tuner.narrowed(proposal))] if proposal else []

def first_diffs(problem):
    tuner, tree = Tuner(problem, problem.sites[0]), Tree(Evaluation("not-faster", "", 1.0))
    return narrowings(tuner, tuner.begin(tree.root, tree)())

@pytest.fixture
def launches(monkeypatch):
    from triton.runtime.jit import JITFunction

    seen, run = [], JITFunction.run

    def noting(self, *args, grid, **kwargs):
        compiled = run(self, *args, grid=grid, **kwargs)
        given = dict(zip(self.arg_names, args)) | kwargs
        grid = list(grid(given) if callable(grid) else grid)
        seen.append({"BLOCK": given["BLOCK"], "num_warps": compiled.metadata.num_warps, "grid": grid})
        return compiled

    monkeypatch.setattr(JITFunction, "run", noting)
    return seen

def sites_of(call):
    sites = []
    triton_adapter.state.listener.on_request = lambda request: sites.append(site_of(request))
    call()
    return sites
"""
