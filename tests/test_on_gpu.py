"""What only a real GPU can show."""

import json

import pytest
import torch

from pytest_kernelpro.measure.hold import hold_stream

pytestmark = pytest.mark.gpu


def test_badly_tiled_matmul_is_diagnosed_mended_and_then_guarded(project):
    project.copy("matmul")

    found = project.run("--kernelpro", "--benchmark-json=times.json")

    assert found.test["findings"][0]["code"] == "KP102", found.output
    assert found.test["searches"][0]["win"]["against_reference"], found.output
    assert [span["name"] for span in found.test["profiles"][0]["timeline"]] == ["matmul_kernel"]
    (benchmark,) = json.loads(project.read("times.json"))["benchmarks"]
    assert benchmark["stats"]["median"] * 1e6 == pytest.approx(found.test["profiles"][0]["median_us"], rel=1e-3)
    assert project.command("git", "apply", "--check", *project.patches).returncode == 0

    project.edit("matmul.py", "= 32, 64, 32", "= 128, 128, 64")
    assert project.run("--kernelpro-update", "--kernelpro-budget=0").status == 0

    project.edit(
        "matmul.py", "tl.dot(a, b, total)", 'tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")'
    )
    blocked = project.run("--kernelpro", "--kernelpro-budget=0")

    assert blocked.test["blocked_by"] == ["KP101"], blocked.output
    assert "--> matmul.py:27   total = tl.dot(a.to" in blocked.output and "help: keep the operands" in blocked.output


def test_launches_are_tuned_without_the_fixture(project):
    project.copy("matmul").edit("test_matmul.py", "kernelpro(matmul, a, b)", "matmul(a, b)").edit(
        "test_matmul.py", "(kernelpro)", "()"
    )

    outcome = project.run("--kernelpro", "--kernelpro-budget=20")

    win = outcome.test["searches"][0]["win"]
    assert win and "a.shape == (4096, 4096)" in win["diff"], outcome.output
    assert "against the original's own output" in win["verification"]["tolerance"]


@pytest.mark.parametrize("case", ["attention", "autotuned", "backward", "inductor", "helion"])
@pytest.mark.parametrize("record_on_gpu", [True, False])
def test_a_baseline_serves_with_and_without_a_gpu(project, case, record_on_gpu):
    if case == "helion":
        pytest.importorskip("helion")
    first, second = (["--kernelpro"], ["--kernelpro-target=sm_90"])[:: 1 if record_on_gpu else -1]
    assert project.copy(f"gate/{case}").run(*first, "--kernelpro-update").status == 0

    outcome = project.run(*second, "--kernelpro-strict")

    assert (outcome.status, outcome.test["outcome"]) == (0, "checked"), outcome.output


def test_a_stream_is_held_by_the_whole_cards_timer(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_sleep", None)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        hold_stream(1_000_000_000)

    assert not stream.query() and torch.cuda.current_stream().query()
    stream.synchronize()


def test_the_users_own_profiler_still_works(project):
    project.write(
        "test_profiled.py",
        """
        import pytest, torch

        @pytest.mark.kernelpro
        def test_profiled():
            x = torch.ones(8, device="cuda")
            with torch.profiler.profile() as profile:
                (x + x).sum().item()
            assert any("elementwise_kernel" in event.name for event in profile.events())
        """,
    )

    outcome = project.run("--kernelpro")

    assert outcome.status == 0 and "torch.profiler" in outcome.test["reasons"][0], outcome.output


def test_six_gigabytes_of_input_are_verified_on_the_device(project):
    if torch.cuda.get_device_properties(0).total_memory < 75 << 30:
        pytest.skip("needs a card with 80 GB")
    project.write("kernel.py", "import torch\n\ndef swish(x):\n    return x * torch.sigmoid(x)\n")
    project.write(
        "test_kernel.py",
        """
        import resource, pytest, torch, kernel

        @pytest.mark.kernelpro(optimize=True, proposers=[])
        def test_swish(kernelpro):
            kernelpro(kernel.swish, torch.randn(24_576, 65_536, device="cuda"))

        def test_nothing_went_through_the_host():
            for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN):
                assert resource.getrusage(who).ru_maxrss < 5 << 20
        """,
    )

    outcome = project.judge("kernel.py", "import torch\n\ndef swish(x):\n    return torch.nn.functional.silu(x)\n")

    win = outcome.test["searches"][0]["win"]
    assert outcome.status == 0 and win, outcome.output
    assert (
        "against the original in fp64" in win["verification"]["tolerance"] and not win["verification"]["inputs_dropped"]
    )
