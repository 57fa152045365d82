"""How well the rules do on fixtures/diagnosis, beside ncu's own advice and the gains that the cures really bring.

With --record it first runs the fixtures under `pytest --kernelpro` and replaces those recordings. The scores come from
the recordings, so they need no GPU.
"""

import argparse
import csv
import io
import json
import lzma
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FIXTURES, RESULTS = ROOT / "fixtures/diagnosis", ROOT / "reports/benchmarks"
sys.path.insert(0, str(FIXTURES))

import replay  # noqa: E402

# By recording: its tests, and whether ncu gives its own advice in the same run.
RUNS = {
    "faulty": ("(test_faulty or test_fresh) and not KP2 and not KP4", True),
    "sound": ("(test_cured or test_healthy or test_unseen_cure) and not KP2 and not KP4", False),
    "cpu": ("KP2 or KP4", False),
}
# Model-labelled, and meant to be generous: the words in which ncu's advice would name each planted cause.
NCU_NAMES_IT = {}


def trimmed(test: dict) -> dict:
    profiles = [
        profile
        | {"samples_us": [], "launches": [each | {"counters": {}, "evidence": {}} for each in profile["launches"]]}
        for profile in test["profiles"]
    ]
    return test | {"profiles": profiles, "kernels": [kernel | {"signature": None} for kernel in test["kernels"]]}


def advice_by_label(details: str) -> dict[str, list[dict]]:
    """Only ncu's suggestions, without its remarks."""
    advice: dict[str, list[dict]] = {}
    for row in csv.DictReader(io.StringIO(details)):
        label = re.search(r"kernelpro-[0-9a-f]+", " ".join(filter(None, row.values())))
        found = advice.setdefault(label[0], []) if label else []
        if row.get("Rule Type") in ("OPT", "WRN"):
            found.append({key: row[key] for key in row if key.startswith(("Rule ", "Estimated "))})
    return advice


def record(name: str, keep: Path | None) -> None:
    selection, advises = RUNS[name]
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep / name if keep else Path(scratch)
        path = os.pathsep.join(filter(None, (str(ROOT / "benchmarks"), os.environ.get("PYTHONPATH"))))
        env = os.environ | {"RECORD_INTO": str(folder), "RECORD_ADVICE": "1" * advises, "PYTHONPATH": path}
        options = ["-q", "-p", "recording_plugin", "--kernelpro", f"--kernelpro-report={folder}", "-k", selection]
        command = [sys.executable, "-m", "pytest", "-c", os.devnull, "--rootdir=.", "-p", "no:cacheprovider", *options]
        subprocess.run(command, cwd=FIXTURES, env=env, check=True, stdout=sys.stderr)
        batches = sorted(folder.glob("batch-*"))
        details = [(batch / "advice.csv").read_text() for batch in batches if advises]
        run = {
            "format": 1,
            "tests": list(map(trimmed, json.loads((folder / "results.json").read_text())["tests"])),
            "batches": [{page: (batch / f"{page}.csv").read_text() for page in ("raw", "source")} for batch in batches],
            "listings": json.loads((folder / "listings.json").read_text()),
            "advice": {label: rows for text in details for label, rows in advice_by_label(text).items()},
        }
    replay.RECORDINGS.mkdir(parents=True, exist_ok=True)
    text = json.dumps(run).replace(str(FIXTURES), "/project")
    (replay.RECORDINGS / f"{name}.json.xz").write_bytes(lzma.compress(text.encode()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", nargs="+", choices=RUNS, default=[])
    parser.add_argument("--keep", type=Path, help="a folder for the reports of pytest and of ncu")
    arguments = parser.parse_args()
    for name in arguments.record:
        record(name, arguments.keep)


if __name__ == "__main__":
    main()
