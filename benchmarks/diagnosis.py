"""How well the rules do on fixtures/diagnosis, beside ncu's own advice and the gains that the cures really bring.

With --record it first runs the fixtures under `pytest --kernelpro` and replaces those recordings. The scores come from
the recordings and from cure_gains.json, so they need no GPU.
"""

import argparse
import csv
import io
import json
import lzma
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from pytest_kernelpro.diagnose.rulebook import Rulebook
from pytest_kernelpro.measure.ncu_output import INSTRUCTION_COLUMNS, LAUNCH_METRICS

ROOT = Path(__file__).resolve().parents[1]
FIXTURES, RESULTS = ROOT / "fixtures/diagnosis", ROOT / "reports/benchmarks"
replay = SimpleNamespace(**runpy.run_path(str(FIXTURES / "replay.py")))

# By recording: its tests, and whether ncu gives its own advice in the same run.
RUNS = {
    "faulty": ("(test_faulty or test_fresh) and not KP2 and not KP4", True),
    "sound": ("(test_cured or test_healthy or test_unseen_cure) and not KP2 and not KP4", False),
    "cpu": ("KP2 or KP4", False),
}
# Model-labelled, and meant to be generous: the words in which ncu's advice would name each planted cause.
NCU_NAMES_IT = {
    "KP101": r"tensor core",
    "KP102": r"wgmma|GMMA|warpgroup",
    "KP103": r"TF32|precision",
    "KP104 KP602": r"local (load|store|memory)|spill",
    "KP105 KP106": r"wider|vectori[sz]",
    "KP107": r"asynchronous|cp\.async",
    "KP108": r"seriali[sz]|wgmma|GMMA",
    "KP109": r"FP64|double.precision|64-bit floating",
    "KP110": r"debug",
    "KP501": r"theoretical occupancy.*is limited by",
    "KP502": r"scoreboard dependency on a L1TEX",
    "KP503 KP604": r"CTA barrier",
    "KP504": r"threads per warp|divergen",
    "KP505": r"special math|\bXU\b",
    "KP506": r"shared memory instructions",
    "KP507 KP603": r"uncoalesced global|access pattern for global",
    "KP508 KP601": r"bank conflict|uncoalesced shared",
    "KP509": r"analyzing DRAM|DRAM bottleneck",
    "KP510": r"limited by the number of required registers",
    "KP511": r"analyzing L[12]|reuse|data locality",
    "KP512": r"less than the GPU's|too small to fill",
    "KP513": r"partial wave|imbalance|number of active cycles|multiprocessors",
    "KP514": r"atomic",
    "KP605": r"fast.math|division|intrinsic",
}


def trimmed(test: dict) -> dict:
    profiles = [
        profile
        | {"samples_us": [], "launches": [each | {"counters": {}, "evidence": {}} for each in profile["launches"]]}
        for profile in test["profiles"]
    ]
    return test | {"profiles": profiles, "kernels": [kernel | {"signature": None} for kernel in test["kernels"]]}


def narrowed(page: str) -> str:
    """Without the columns that only ncu's own sections add."""
    wanted = {*LAUNCH_METRICS.values(), *(name for pair in INSTRUCTION_COLUMNS.values() for name in pair)}
    text, kept = io.StringIO(), []
    for row in csv.reader(io.StringIO(page)):
        if row[0] in ("ID", "Address"):
            first_metric = row.index("CC") + 1 if row[0] == "ID" else 2
            kept = [at for at, name in enumerate(row) if at < first_metric or name in wanted]
        cells = row if row[0] == "Kernel Name" else [row[at] for at in kept]
        csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n").writerow(cells)
    return text.getvalue()


def advice_by_label(details: str) -> dict[str, list[dict]]:
    advice: dict[str, list[dict]] = {}
    for row in csv.DictReader(io.StringIO(details)):
        if row.get("Rule Name") and (label := re.search(r"kernelpro-[0-9a-f]+", " ".join(filter(None, row.values())))):
            advice.setdefault(label[0], []).append({key: row[key] for key in row if key.startswith(("Rule ", "Est"))})
    return advice


def record(name: str, keep: Path | None) -> None:
    selection, advises = RUNS[name]
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep / name if keep else Path(scratch)
        path = os.pathsep.join(filter(None, (str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH"))))
        env = os.environ | {"RECORD_INTO": str(folder), "RECORD_ADVICE": "1" * advises, "PYTHONPATH": path}
        env["OMP_NUM_THREADS"] = "1"  # as the CPU loops have
        options = ["-q", "-p", "recording_plugin", "--kernelpro", f"--kernelpro-report={folder}", "-k", selection]
        command = [sys.executable, "-m", "pytest", "-c", os.devnull, "--rootdir=.", "-p", "no:cacheprovider", *options]
        subprocess.run(command, cwd=FIXTURES, env=env, check=True, stdout=sys.stderr)
        save(name, folder, str(FIXTURES))


def save(name: str, folder: Path, fixtures_path: str) -> None:
    batches = sorted(folder.glob("batch-*"))
    details = [path.read_text() for path in folder.glob("batch-*/advice.csv")]
    run = {
        "format": 1,
        "tests": list(map(trimmed, json.loads((folder / "results.json").read_text())["tests"])),
        "batches": [{page: narrowed((at / f"{page}.csv").read_text()) for page in ("raw", "source")} for at in batches],
        "listings": json.loads((folder / "listings.json").read_text()),
        "advice": {label: rows for text in details for label, rows in advice_by_label(text).items()},
    }
    replay.RECORDINGS.mkdir(parents=True, exist_ok=True)
    text = re.sub(r"/[\w./-]+/site-packages/", "/site-packages/", json.dumps(run).replace(fixtures_path, "/project"))
    (replay.RECORDINGS / f"{name}.json.xz").write_bytes(lzma.compress(text.encode()))


def ncu_verdict(code: str, advice: list[dict]) -> dict:
    """Any text of ncu's counts as naming the cause. Its first is the one with the largest estimate for the kernel."""
    words = next(words for codes, words in NCU_NAMES_IT.items() if code in codes)
    naming = [row for row in advice if re.search(words, row["Rule Description"], re.IGNORECASE)]

    def rank(row: dict) -> tuple[bool, float]:
        return row["Estimated Speedup Type"] == "global", float(row["Estimated Speedup"] or 0)

    return {
        "ncu_suggestions": sum(row["Rule Type"] != "INF" for row in advice),
        "ncu_names_it": bool(naming),
        "ncu_ranks_it_first": any(rank(row) == max(map(rank, advice)) for row in naming),
    }


def scored(results: dict, kind: str, cure_kind: str, gains: dict) -> dict:
    rows, advice = {}, replay.recording("faulty")["advice"]
    for name in (name[len(kind) + 1 : -1] for name in results if name.startswith(kind)):
        result, code = results[f"{kind}[{name}]"], name[:5]
        cure = next(each for other, each in results.items() if other.startswith(cure_kind) and name in other)
        planted = next((finding for finding in result.findings if finding.code == code), None)
        is_energy = code.startswith("KP6")
        predicted = planted and (planted.winnable_energy if is_energy else planted.expected_gain)
        rows[name] = {
            "findings": [f"{finding.code} {finding.severity}" for finding in result.findings],
            "findings_of_the_cure": [f"{finding.code} {finding.severity}" for finding in cure.findings],
            "ranks_first": bool(planted) and result.findings[0] is planted,
            "fires_on_the_cure": any(finding.code == code for finding in cure.findings),
            "predicted": predicted and round(predicted, 3),
            "measured": round(gains[name]["energy_saved" if is_energy else "speedup"], 3),
        }
        if own := advice.get(replay.label_of(result.id)):
            rows[name] |= ncu_verdict(code, own)
    totals = ("ranks_first", "fires_on_the_cure", "ncu_names_it", "ncu_ranks_it_first", "ncu_suggestions")
    summary = {"kernels": len(rows), "kernels_under_ncu": sum("ncu_names_it" in row for row in rows.values())}
    return summary | {total: sum(row.get(total, 0) for row in rows.values()) for total in totals} | {"cases": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", nargs="+", choices=RUNS, default=[])
    parser.add_argument("--keep", type=Path, help="a folder for the reports of pytest and of ncu")
    arguments = parser.parse_args()
    for name in arguments.record:
        record(name, arguments.keep)
    results, gains = replay.replayed(Rulebook()), json.loads((RESULTS / "cure_gains.json").read_text())
    healthy = {name: result for name, result in results.items() if name.startswith("healthy")}
    scores = {
        "devices": sorted({result.profiles[0].device for result in results.values()}),
        "tuned_on": scored(results, "faulty", "cured", gains),
        "fresh": scored(results, "fresh", "unseen_cure", gains),
        "healthy": {name: [f"{f.code} {f.severity}" for f in result.findings] for name, result in healthy.items()},
    }
    print(json.dumps(scores, indent=1))


if __name__ == "__main__":
    main()
