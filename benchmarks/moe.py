"""The MoE weight gradient: our tuned Triton kernel, PyTorch's, VeOmni's and the search's best, in pairs in one run.

`tune DIR` makes a project of fixtures/moe, with the tuner's best settings applied. Search there, with a model or with
`kernelpro ask` and `tell`. `time DIR` then prints the comparison, the roofline and the search's curve as JSON. It runs
the search's patch in its own process, with no isolation.
"""

import argparse
import importlib.util
import json
import random
import runpy
import shutil
import statistics
import subprocess
import sys
import tempfile
import types
from collections.abc import Callable
from pathlib import Path

import torch

from pytest_kernelpro import device_lock
from pytest_kernelpro.bench.jobs import REPORT
from pytest_kernelpro.errors import KernelProError
from pytest_kernelpro.measure import paired
from pytest_kernelpro.measure.clock import time_us
from pytest_kernelpro.measure.roofline import device_name, roofline
from pytest_kernelpro.measure.work import size_in_bytes
from pytest_kernelpro.patch import apply_diff
from pytest_kernelpro.report.files import read_results
from pytest_kernelpro.search.journal import Journal
from pytest_kernelpro.search.tree import Evaluation, Tree
from pytest_kernelpro.verify.tolerance import error_of, magnitude, misplaced_specials
from pytest_kernelpro.wording import exception_line

FIXTURE = Path(__file__).parents[1] / "fixtures/moe"
PAIRS = 60
# Relative RMS. Two roundings to bf16 stay well under it.
MOST_ERROR = 0.01
TRITON_KERNELS = ("triton", "veomni")


def configure(project: Path, **settings: object) -> None:
    table = "".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items())
    (project / "pyproject.toml").write_text(f"[tool.pytest.ini_options]\n\n[tool.kernelpro]\n{table}")


def tune(project: Path, candidates: int) -> dict:
    """Screened only: `time` checks the tuned kernel's result, and so does each later test against its reference."""
    shutil.copytree(FIXTURE, project, ignore=shutil.ignore_patterns("__pycache__"))
    configure(project, proposers="tuner", max_candidates=candidates, budget=3600, screen_only=True, counters=False)
    subprocess.run([sys.executable, "-m", "pytest", "-q", "--kernelpro"], cwd=project, stdout=sys.stderr, check=True)
    (result,), _ = read_results(project / REPORT)
    if not result.candidates:
        sys.exit(f"the tuner did not run: {'; '.join([*result.reasons, *(each.summary for each in result.searches)])}")
    faster = [candidate for candidate in result.candidates if candidate.outcome == "faster"]
    best = max(faster, key=lambda candidate: candidate.speedup, default=None)
    for name, text in apply_diff(project, best.diff).items() if best else ():
        (project / name).write_text(text)
    (project / REPORT).rename(project / "reports/tuning")
    configure(project, proposers=["claude", "command"], screen_only=True)
    return {"search": result.searches[0].summary, "applied": best and best.idea, "speedup": best and best.speedup}


def searched_tree(project: Path) -> Tree:
    tree = Tree(Evaluation("not-faster", "the original", 1.0))
    journals = list((project / REPORT).glob("journal/*.jsonl"))
    if len(journals) > 1:
        sys.exit(f"{journals[0].parent} holds {len(journals)} journals; remove those of other versions of the kernel")
    for path in journals:
        with Journal(path, tree):
            pass
    return tree


def curve(tree: Tree) -> list[dict]:
    """A round is one candidate. Speed-ups are over the tuned Triton kernel."""
    rounds, best = [], 0.0
    for node in tree.nodes[1:]:
        best = max(best, node.speedup)
        rounds.append(
            {
                "round": node.id,
                "parent": node.parent.id,
                "idea": node.proposal.idea,
                "outcome": node.evaluation.outcome,
                "reason": node.evaluation.reason,
                "speedup": node.speedup or None,
                "best": best or None,
                "diagnoses": node.evaluation.diagnoses,
            }
        )
    return rounds


def best_patch(project: Path, tree: Tree) -> tuple[str, dict] | None:
    """The verified one if the last run has it, or else the fastest in screening."""
    results = read_results(project / REPORT)[0] if (project / REPORT / "results.json").exists() else []
    for win in (search.win for result in results for search in result.searches if search.win):
        return win.diff, {"round": win.candidate, "verified": True, "inputs_tried": win.verification.inputs_tried}
    return next(((node.proposal.diff, {"round": node.id, "verified": False}) for node in tree.ranking()), None)


def kernel_in(folder: Path) -> Callable:
    spec = importlib.util.spec_from_file_location(f"moe_{len(sys.modules)}", folder / "moe.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.weight_gradient


def veomni_kernel(checkout: Path) -> Callable:
    """The packages above its file are stood in for, since theirs import a whole training stack."""
    files = (path for path in checkout.glob("veomni/**/group_gemm.py") if "def group_gemm_same_mn" in path.read_text())
    if (file := next(files, None)) is None:
        sys.exit(f"{checkout} has no group_gemm.py under veomni/ that defines group_gemm_same_mn")
    parts = file.relative_to(checkout).with_suffix("").parts
    for depth in range(1, len(parts)):
        sys.modules[".".join(parts[:depth])] = package = types.ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(checkout.joinpath(*parts[:depth]))]
    same_mn = importlib.import_module(".".join(parts)).group_gemm_same_mn

    def weight_gradient(x, g, ends):
        out = x.new_empty(len(ends), x.shape[1], g.shape[1])
        same_mn(a=x, b=g, c=out, cumsum_K=ends, max_K=len(x), transpose_a=True, transpose_b=False)
        return out

    return weight_gradient


def check(version: Callable, inputs: tuple, truth: torch.Tensor) -> dict:
    torch.full_like(truth, torch.nan)  # freed at once, so that an expert that is never written shows
    try:
        result = version(*inputs)
    except Exception as error:  # a rival that cannot run here must not cost the others' figures
        return {"failed": exception_line(error)}
    error, specials = error_of(result, truth).rms / magnitude(truth).rms, misplaced_specials(result, truth)
    return {"error": error, "values_not_finite": specials, "right": error < MOST_ERROR and not specials}


def side_by_side(versions: dict[str, Callable], inputs: tuple, reference: Callable) -> dict:
    x, g, ends = inputs
    truth = reference(*inputs)
    rows = {name: check(version, inputs, truth) for name, version in versions.items()}
    times: dict[str, list[float]] = {name: [] for name, row in rows.items() if "failed" not in row}
    rivals = [name for name in TRITON_KERNELS if rows.get(name, {}).get("right")]
    if not rivals:
        sys.exit(f"no Triton kernel gives the right result: {rows}")
    flops = 2 * int(ends[-1]) * x.shape[1] * g.shape[1]
    limit = roofline(x.device, x.dtype, flops, size_in_bytes([*inputs, truth]), tf32=False)
    with device_lock.exclusive(x.device):
        for name in (name for _ in range(PAIRS) for name in random.sample(list(times), len(times))):
            times[name].append(time_us(lambda name=name: versions[name](*inputs), x.device))
    medians = {name: statistics.median(samples) for name, samples in times.items()}
    baseline = min(rivals, key=medians.get)
    for name, samples in times.items():
        rows[name] |= {"us": medians[name], "over_the_baseline": vars(paired.compare(times[baseline], samples))}
    roof = vars(limit) | {"over_the_baseline": medians[baseline] / limit.floor_us}
    return {"device": device_name(x.device), "baseline": baseline, "versions": rows, "roofline": roof}


def compare(project: Path, veomni: Path | None) -> dict:
    routing, tree = runpy.run_path(str(project / "routing.py")), searched_tree(project)
    versions = {
        "triton": kernel_in(project),
        "pytorch": lambda x, g, ends: torch.nn.functional.grouped_mm(x.T, g, offs=ends),
    } | ({"veomni": veomni_kernel(veomni.resolve())} if veomni else {})
    with tempfile.TemporaryDirectory() as patched, device_lock.shared(torch.device("cuda")):
        if patch := best_patch(project, tree):
            Path(patched, "moe.py").write_text(apply_diff(project, patch[0])["moe.py"])
            versions["search"] = kernel_in(Path(patched))
        found = side_by_side(versions, routing["published_inputs"](), routing["reference"])
    return found | {"patch": patch and patch[1], "curve": curve(tree)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("tune", "time"))
    parser.add_argument("project", type=Path, metavar="DIR")
    parser.add_argument("--candidates", type=int, default=16, help="the most that the tuner may try (default: 16)")
    parser.add_argument("--veomni", type=Path, metavar="CHECKOUT", help="time its kernel too; it needs Triton 3.6")
    arguments = parser.parse_args()
    project, tuning = arguments.project.resolve(), arguments.step == "tune"
    if project.exists() if tuning else not (project / "routing.py").is_file():
        parser.error(f"{project} exists already" if tuning else f"{project} was not made by the step `tune`")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    try:
        found = tune(project, arguments.candidates) if tuning else compare(project, arguments.veomni)
    except KernelProError as error:
        sys.exit(str(error))
    print(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
