"""Whole searches on real processes: faults, isolation, budgets, and ask and tell."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pytest_kernelpro.patch import make_diff
from pytest_kernelpro.worker import sandbox

GOOD = "def product(a, b):\n    return a @ b\n"


def reply(code, idea="an idea"):
    return f"IDEAS:\n1. {idea}\n2. another idea\nCHOSEN: {idea}\nFILE: kernel.py\n```python\n{code}```\n"


def with_replies(project, codes, settings=""):
    """A command that gives these kernels in turn, and then fails."""
    for number, code in enumerate(codes):
        project.write(f"../replies/{number:02}", reply(code))
    project.write("../agent.sh", 'cd ../replies; cat >> ../prompts; next=$(ls | head -1); cat "$next" && rm "$next"')
    return project.configure(f"command = 'sh ../agent.sh'\nproposers = ['command']\nparallel_requests = 1\n{settings}")


def processes_under(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            found += [int(process.name)] if str(folder) in str((process / "cwd").readlink()) else []
        except OSError:
            continue
    return found


@pytest.fixture
def scratch(project, tmp_path):
    (folder := tmp_path / "scratch").mkdir()
    project.copy("candidates/product").env["TMPDIR"] = str(folder)
    return folder


def short_of_memory(times):
    """Only so many calls fail, whichever processes make them."""
    return f"""\
import os, torch
def product(a, b):
    if len(os.listdir(os.environ["FAILURES"])) < {times}:
        open(f"{{os.environ['FAILURES']}}/{{os.getpid()}}", "w")
        raise torch.OutOfMemoryError("CUDA out of memory")
    return a @ b
"""


@pytest.mark.parametrize(("times", "outcome"), [(2, "faster"), (99, "crashed")])
def test_a_candidate_is_blamed_for_a_full_device_only_if_that_lasts(project, scratch, tmp_path, times, outcome):
    (failures := tmp_path / "failures").mkdir()
    project.env["FAILURES"] = str(failures)
    settings = "isolation = 'process'\nmax_candidates = 1\nscreen_only = true"

    run = with_replies(project, [short_of_memory(times)], settings).run("--kernelpro")

    assert [each["outcome"] for each in run.test["candidates"]] == [outcome], run.output


def test_the_search_outlives_its_candidates(project, scratch):
    faults = {
        "while True: print('flood' * 1000)": ("timeout", "no answer in 6 s, on the test's own inputs"),
        "import ctypes; ctypes.string_at(0)": ("crashed", "SIGSEGV"),
        "import os, time; time.sleep(600) if os.fork() == 0 else os._exit(7)": ("crashed", "exited with 7"),
        "raise SystemExit(1)": ("crashed", "SystemExit"),
        "bytearray(1 << 50)": ("crashed", "MemoryError"),
        "import time; held = b'x' * (1 << 30); time.sleep(60)": ("crashed", "more than 0.8 GiB of memory"),
        "return (": ("invalid", "not valid Python"),
    }
    codes = [f"def product(a, b):\n    {fault}\n" for fault in faults]
    limits = "candidate_timeout = 6\ncandidate_memory = 0.8\nisolation = 'process'\nmax_candidates = 8"
    with_replies(project, [*codes, GOOD], limits)

    outcome = project.run("--kernelpro")

    assert outcome.status == 0 and project.patches, outcome.output
    for candidate, (kind, reason) in zip(outcome.test["candidates"], faults.values(), strict=False):
        assert candidate["outcome"] == kind and reason in candidate["reason"], candidate
    assert "# Mode: repair" in project.read("../prompts")
    assert not processes_under(scratch) and not list(scratch.glob("kernelpro-*"))


def test_a_search_that_stopped_at_the_roofline_goes_on_if_its_finalist_is_refused(project, scratch):
    # So that any real gain is near the roofline, whatever this machine's is.
    project.write(
        "near.py",
        """
        from pytest_kernelpro.search import loop

        Budget, NEVER = loop.Budget, float("inf")
        loop.Budget = lambda s, c, enough=NEVER, *rest: Budget(s, c, enough if enough == NEVER else 1.5, *rest)
        """,
    )
    tiring = "def product(a, b, calls=[]):\n    calls.append(0)\n    return a @ b * (len(calls) < 100)\n"
    with_replies(project, [tiring, GOOD], "max_candidates = 2")

    outcome = project.run("--kernelpro", "-p", "near")

    assert [(c["outcome"], c["verified"]) for c in outcome.test["candidates"]] == [("wrong", False), ("faster", True)]
    assert outcome.output.index("verifying #1") < outcome.output.index("product #2"), outcome.output


def test_past_a_wrong_floor_a_proof_is_not_given_up_for_a_level_candidate(project, scratch):
    project.write(
        "wrong_floor.py",
        """
        from pytest_kernelpro.optimise import floors
        from pytest_kernelpro.search import loop

        Budget, NEVER = loop.Budget, float("inf")
        loop.Budget = lambda s, c, enough=NEVER, *rest: Budget(s, c, enough if enough == NEVER else 1.5, *rest)
        floors.is_beaten = lambda *_: True
        """,
    )
    wait = "import time\n\ndef product(a, b):\n    time.sleep({})\n    return a @ b{}\n"
    project.write("kernel.py", wait.format(0.03, ""))
    with_replies(project, [wait.format(0.0055, ""), wait.format(0.005, " + 0")], "max_candidates = 2\nmin_gain = 0.5")

    outcome = project.run("--kernelpro", "-p", "wrong_floor")

    assert [(c["outcome"], c["verified"]) for c in outcome.test["candidates"]] == [("faster", True), ("faster", False)]


def test_a_killed_or_interrupted_run_leaves_no_worker_and_the_next_resumes(project, scratch):
    def stop_after(candidate, factor, number):
        shutil.rmtree(project.root.parent / "replies", ignore_errors=True)
        with_replies(
            project, [GOOD.replace("a @ b", f"{factor} * a @ b"), "def product(a, b):\n    while True: pass\n"]
        )
        run = subprocess.Popen(
            project.pytest_command("--kernelpro"),
            cwd=project.root,
            env=project.env,
            stdout=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
        )
        assert "wrong" in next(line for line in run.stdout if candidate in line)
        assert processes_under(scratch)
        os.kill(run.pid, number)
        run.communicate(timeout=60)
        deadline = time.monotonic() + 30
        while processes_under(scratch) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not processes_under(scratch) and project.read("kernel.py") == source
        return run.returncode, len(list(scratch.glob("kernelpro-*")))

    source = project.read("kernel.py")
    assert stop_after("#1", 2, signal.SIGKILL) == (-signal.SIGKILL, 1)
    assert stop_after("#2", 3, signal.SIGINT) == (pytest.ExitCode.INTERRUPTED, 0)

    shutil.rmtree(project.root.parent / "replies")
    outcome = with_replies(project, ["def broken(\n"], "max_candidates = 3").run("--kernelpro")

    assert [candidate["outcome"] for candidate in outcome.test["candidates"]] == ["wrong", "wrong", "invalid"]


def test_a_candidate_has_no_secrets_no_network_and_no_way_into_the_project(project, scratch):
    if sandbox.choose("auto") != "bubblewrap":
        pytest.skip("needs a working bubblewrap")
    project.env |= {"GITHUB_TOKEN": "secret-1", "MY_API_KEY": "secret-2", "INDEX": "https://me:secret-3@example.com"}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        probe = f"""
import os, socket
def product(a, b):
    seen = [value for value in os.environ.values() if "secret-" in value]
    online = socket.socket().connect_ex({listener.getsockname()!r}) == 0
    raise ValueError(seen, online, os.access({str(project.root)!r}, os.W_OK), os.access(".", os.W_OK))
"""
        outcome = project.judge("kernel.py", probe)

    assert "([], False, False, True)" in outcome.test["candidates"][0]["reason"]


def test_a_patch_may_touch_only_the_sources(project, scratch):
    (candidate,) = project.judge("test_kernel.py", project.read("test_kernel.py").replace("256", "8")).test[
        "candidates"
    ]

    assert candidate["outcome"] == "invalid" and "may change only kernel.py" in candidate["reason"]


def test_a_check_that_zeros_would_pass_gives_no_patch(project, scratch):
    project.edit("test_kernel.py", "optimize=True", "optimize=True, atol=1e30")

    (candidate,) = project.judge("kernel.py", GOOD).test["candidates"]

    assert "all zeros would pass the check" in candidate["reason"] and not project.patches


def test_an_unusual_project_gets_its_patch_and_a_loose_assertion_earns_a_warning(project):
    """It is an editable install, has options of its own and odd names, and its files were saved on Windows."""
    project = type(project)(project.root.with_name("größe 1")).copy("candidates/product")
    project.write(
        "conftest.py",
        """
        import pytest

        def pytest_addoption(parser):
            parser.addoption("--rows", type=int, default=1)
            parser.addoption("--wide", action="store_true")
            parser.addoption("--api-key")

        @pytest.fixture
        def shape(request):
            option = request.config.getoption
            assert not (option("--api-key") and request.config.rootpath.parent.name == "project")
            return option("--rows"), 2048 if option("--wide") else 1
        """,
    )
    project.write("other/conftest.py", "def pytest_addoption(parser): parser.addoption('--elsewhere')")
    project.edit("test_kernel.py", "(kernelpro)", "(kernelpro, shape)").edit("test_kernel.py", "256, 2048", "shape")
    project.edit("test_kernel.py", "from kernel", "from package.kernel")
    project.edit("test_kernel.py", "reference=torch.matmul, ", "").write("source files/package/__init__.py", "")
    project.env["PYTHONPATH"] = f"{project.root / 'source files'}:{project.env.get('PYTHONPATH', project.root)}"
    name = "source files/package/kernel.py"
    kernel = (project.root / "kernel.py").rename(project.root / name)
    (project.root / "new.diff").write_text(make_diff(project.root, {name: GOOD}), "utf-16", newline="\r\n")
    kernel.write_text(kernel.read_text(), "utf-8-sig", newline="\r\n")
    options = ["other", "test_kernel.py", "--rows", "256", "--wide", "--api-key=k", "--elsewhere=1"]

    outcome = project.run("--kernelpro-candidate=new.diff", *options)

    assert outcome.test["candidates"][0]["outcome"] == "faster", outcome.output
    assert "the test would pass if product returned zeros" in outcome.output
    assert project.command("git", "apply", *project.patches).returncode == 0
    assert kernel.read_bytes() == GOOD.replace("\n", "\r\n").encode("utf-8-sig")


def test_lower_precision_is_accepted_with_consent_and_the_patch_moves_the_baseline(project, scratch):
    project.edit("test_kernel.py", "optimize=True", "optimize=True, precision='bf16'")
    project.run("--kernelpro-update", "--kernelpro-budget=0")

    outcome = project.judge("kernel.py", GOOD.replace("a @ b", "a @ b.bfloat16().to(b.dtype)"))

    assert "bf16 allowed" in outcome.test["searches"][0]["win"]["verification"]["tolerance"], outcome.output
    assert project.command("git", "apply", *project.patches).returncode == 0
    after = project.run("--kernelpro-strict", "--kernelpro-budget=0")
    assert after.status == 0 and not after.test["improvements"]


def test_the_runs_budget_goes_where_the_most_time_can_be_won(project):
    project.write("kernel.py", "import time\n\ndef wait(x, seconds):\n    time.sleep(seconds)\n    return x + 1\n")
    project.write(
        "test_kernel.py",
        """
        import pytest, torch, kernel

        @pytest.mark.kernelpro(optimize=True)
        @pytest.mark.parametrize("seconds", [0.001, 0.02])
        def test_wait(kernelpro, seconds):
            kernelpro(kernel.wait, torch.randn(8), seconds)
        """,
    )
    with_replies(project, [f"def broken({number}\n" for number in range(9)], "run_max_candidates = 4")

    quick, slow = project.run("--kernelpro").tests

    assert (len(quick["candidates"]), len(slow["candidates"])) == (0, 4)


def test_a_candidate_that_the_budget_cuts_short_gets_no_verdict_until_there_is_time(project, scratch):
    with_replies(project, [f"import time\ntime.sleep(12)\n{GOOD}"], "screen_only = true\nmax_candidates = 1")

    cut, resumed = (project.run("--kernelpro", f"--kernelpro-budget={seconds}") for seconds in (8, 100))

    assert not cut.test["candidates"] and "the time ran out before this was judged: an idea" in cut.output
    assert [candidate["outcome"] for candidate in resumed.test["candidates"]] == ["faster"], resumed.output


def test_ask_and_tell(project, scratch):
    def kernelpro(*arguments):
        done = project.command(
            sys.executable, "-c", "import sys, pytest_kernelpro.cli as c; sys.exit(c.main())", *arguments
        )
        assert done.returncode == 0, done.stdout
        return done.stdout, sorted(project.root.glob("reports/kernelpro/prompts/*.prompt.md"))

    project.configure("screen_only = true")  # test_agent_rounds.py goes on to a patch
    _, (first, second) = kernelpro("ask", "test_kernel.py")
    assert "# Mode: first draft" in first.read_text() and "implement number 2" in second.read_text()
    Path(str(first).replace(".prompt.", ".reply.")).write_bytes(reply(GOOD).replace("\n", "\r\n").encode("utf-8-sig"))
    Path(str(second).replace(".prompt.", ".reply.")).write_text("I have no idea.")

    output, prompts = kernelpro("tell", "--ask", "2")

    assert ".reply.md is #1, faster: " in output and "mend it and tell again" in output and len(prompts) == 3
    assert "# Mode: optimise" in prompts[2].read_text() and "return a @ b" in prompts[2].read_text()


@pytest.mark.gpu
def test_the_search_outlives_a_candidate_that_poisons_the_cuda_context(project, scratch):
    project.edit("test_kernel.py", "2048), torch.rand(2048, 16)", "2048).cuda(), torch.rand(2048, 16).cuda()")
    poison = "def product(a, b):\n    return a[a.long()[:, 0] + 10**9] @ b\n"
    project.write("test_later.py", "import torch\ndef test_later(): assert torch.ones(2).cuda().sum() == 2")

    limits = "max_candidates = 2\nsanitizer = false\nagainst_compile = false"

    outcome = with_replies(project, [poison, GOOD], limits).run("--kernelpro")

    first, second = outcome.test["candidates"]
    assert outcome.status == 0 and first["outcome"] == "crashed" and "CUDA error" in first["reason"], outcome.output
    assert second["verified"] and not processes_under(scratch), outcome.output
