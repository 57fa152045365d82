"""The tuner's patch for each kind of launch, judged by what Triton then launches under the stand-in driver."""

import json
from types import SimpleNamespace

import pytest
from tuner_cases import CASES, CONFTEST, IMPORTS, ROWS, TILES

from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.optimise.problem import source_names
from pytest_kernelpro.patch import apply_diff

pytest.importorskip("triton")

TARGET = "--kernelpro-target=sm_90"
INPUTS = """
import importlib, json, pathlib, pytest, torch
from conftest import *

pytestmark = pytest.mark.kernelpro

def inputs(*shape, dtype=torch.float16, bias=True):
    x = torch.ones(*shape, device="cuda", dtype=dtype)
    return x, torch.ones(shape[-1], device="cuda", dtype=dtype) if bias else None

def save(name, value):
    pathlib.Path(f"{name}.json").write_text(json.dumps(value))
"""
PROPOSE = """
@pytest.mark.parametrize(("name", "alone"), {})
def test_propose(name, alone):
    run = importlib.import_module(name).run
    save(name, first_diffs(problem_of(sites_of(lambda: run(*inputs(64, 1024))), alone)))
"""
WATCH = """
@pytest.mark.parametrize("name", {})
def test_watch(name, launches):
    calls = dict(
        searched=inputs(64, 1024),
        larger=inputs(128, 1024),
        half=inputs(32, 1024),
        small=inputs(1, 1024),
        wider=inputs(64, 2048),
        other_type=inputs(64, 1024, dtype=torch.float32),
        no_bias=inputs(64, 1024, bias=False),
        other_rank=inputs(1024),
    )
    seen = dict()
    for call, given in calls.items():
        importlib.import_module(name).run(*given)
        seen[call] = launches[-1]
    save(name, seen)
"""


def run(project, test):
    outcome = project.write("conftest.py", CONFTEST).write("test_it.py", INPUTS + test).run(TARGET)
    assert outcome.status == 0, outcome.output


def saved(project, name):
    return json.loads(project.read(f"{name}.json"))


def patch(project, diff):
    for name, text in apply_diff(project.root, diff).items():
        (project.root / name).write_text(text)


def with_cases(project):
    for name, case in CASES.items():
        project.write(f"{name}.py", case.source)
    return project


@pytest.fixture(scope="module")
def diffs(new_project):
    project = with_cases(new_project())
    run(project, PROPOSE.format([(name, case.alone) for name, case in CASES.items()]))
    return {name: saved(project, name) for name in CASES}


def launched_after(project, diffs):
    with_cases(project)
    for diff in diffs.values():
        patch(project, diff)
    run(project, WATCH.format(list(diffs)))
    return {name: saved(project, name) for name in diffs}


@pytest.fixture(scope="module")
def widest(new_project, diffs):
    return launched_after(new_project(), {name: each[0] for name, each in diffs.items()})


@pytest.fixture(scope="module")
def narrowest(new_project, diffs):
    return launched_after(new_project(), {name: each[-1] for name, each in diffs.items()})


def has(launch, settings):
    return settings.items() <= launch.items()


@pytest.mark.parametrize("name", CASES)
def test_a_kind_of_launch_is_tuned_inside_its_guard_only(name, diffs, widest):
    case, launched = CASES[name], widest[name]

    assert case.reads in diffs[name][0], diffs[name][0]
    if case.before:  # or else the autotuner chooses
        assert has(launched["searched"], case.tuned), launched
        assert has(launched["small"], case.before), launched
        assert not has(launched["other_type"], case.tuned), launched


@pytest.mark.parametrize("name", CASES)
def test_the_narrowest_guard_lets_in_the_searched_call_and_no_other_size(name, narrowest):
    tuned = {knob: value for knob, value in CASES[name].tuned.items() if knob != "grid"}
    let_in = {call for call, launch in narrowest[name].items() if has(launch, tuned)}

    assert has(narrowest[name]["searched"], CASES[name].tuned) and let_in <= {"searched", "no_bias"}, narrowest[name]


def test_warps_serve_other_sizes_with_the_same_block(widest):
    for name in ("from_a_helper", "two_sets_of_options", "warps_by_heuristic"):
        let_in = {call for call, launch in widest[name].items() if launch["num_warps"] == 1}
        assert let_in == {"searched", "larger", "half", "no_bias"}, name
    assert widest["large_tile"]["larger"]["num_warps"] == 16


def test_a_tile_that_was_verified_alone_serves_its_own_shapes_only(widest, diffs):
    assert widest["tile_as_a_number"]["larger"]["BLOCK"] == 128 and len(diffs["tile_as_a_number"]) == 1
    assert has(widest["tile_in_the_grid"]["larger"], {"BLOCK": 1024, "grid": [128]})


def test_the_middle_guard_drops_smaller_calls(project, diffs):
    launched = launched_after(project, {"from_a_helper": diffs["from_a_helper"][1]})["from_a_helper"]

    assert [launched[call]["num_warps"] for call in ("half", "searched", "larger")] == [8, 1, 1]


TWO_LAUNCHES = """
import torch, triton
from kernels import by_rows, by_tiles

def run(x, bias):
    y = torch.empty_like(x)
    by_rows[(len(x),)](x, bias, y, 1024, 1024)
    grid = (triton.cdiv(x.numel(), 128),)
    by_tiles[grid](y, None, x, x.numel(), 128)
"""
STACK = """
def test_stack():
    import two
    problem = problem_of(sites_of(lambda: two.run(*inputs(64, 1024))))
    (first, second), tree = (Tuner(problem, s) for s in problem.sites), Tree(Evaluation("not-faster", "", 1.0))
    gain = tree.add(tree.root, first.begin(tree.root, tree)(), Evaluation("faster", "", 1.2))
    loss = tree.add(tree.root, first.begin(tree.root, tree)(), Evaluation("not-faster", "", 0.9))
    both = second.begin(gain, tree)()
    assert not second.offers(loss) and first.narrowed(both) is None
    save("stacked", narrowings(second, both))
"""


@pytest.mark.parametrize("level", [0, -1])
def test_one_launchs_gain_is_kept_while_another_is_tuned(project, level):
    kernels = "".join(f"\n@triton.jit{k.replace('kernel', n)}" for k, n in ((ROWS, "by_rows"), (TILES, "by_tiles")))
    run(project.write("kernels.py", IMPORTS + kernels).write("two.py", TWO_LAUNCHES), STACK)
    patch(project, saved(project, "stacked")[level])

    run(project, "def test(launches):\n    import two\n    two.run(*inputs(64, 1024))\n    save('seen', launches)")

    rows, tiles = saved(project, "seen")
    assert rows["num_warps"] == 1 and has(tiles, {"BLOCK": 1024, "grid": [64]})


def test_a_launch_at_module_level(project):
    launch = 'x = torch.ones(64, 1024, device="cuda")\nkernel[(64,)](x, None, x, 1024, 1024)\n'
    project.write("script.py", f"{IMPORTS}\n@triton.jit{ROWS}\n{launch}")
    run(project, "def test():\n    save('diffs', first_diffs(problem_of(sites_of(lambda: __import__('script')))))")
    patch(project, saved(project, "diffs")[0])

    run(project, "def test(launches):\n    import script\n    save('seen', launches)")

    assert saved(project, "seen")[0]["num_warps"] == 1


def test_a_list_that_holds_every_setting_is_declined(project):
    case = CASES["list_comprehension"]
    project.write("full.py", case.source.replace("(4, 8)", "(1, 2, 4, 8, 16, 32)"))

    run(
        project,
        """
def test():
    import full
    problem = problem_of(sites_of(lambda: full.run(*inputs(64, 1024))))
    assert problem.sites[0].settings["num_warps"] == 4  # the one that was picked
    with pytest.raises(Exception, match="already holds every setting"):
        first_diffs(problem)
""",
    )


def test_a_patch_may_change_the_files_of_the_function_its_launches_and_their_kernels(tmp_path):
    function, launch, kernel = (tmp_path / name for name in ("function.py", "launch.py", "kernel.py"))
    for path in (function, launch, kernel):
        path.touch()
    sites = [SimpleNamespace(file=launch, kernel_file=file) for file in (kernel, pytest.__file__, tmp_path / "gone.py")]
    record = SimpleNamespace(code=SimpleNamespace(co_filename=function), is_launch=False, sites=sites)
    watch = SimpleNamespace(
        settings=SimpleNamespace(sources=()), environment=SimpleNamespace(project=Project(tmp_path))
    )

    assert source_names(SimpleNamespace(watch=watch), record) == ["function.py", "launch.py", "kernel.py"]
