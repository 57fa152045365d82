"""What the plugin adds to pytest's start when --kernelpro is not given."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pytest_kernelpro.measure.paired import median_interval

PAIRS = 100
ARMS = {"with": ("-p", "kernelpro"), "without": ()}
# Other plugins would only add noise.
ALONE = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def milliseconds(folder: str, *flags: str) -> float:
    began = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *flags], cwd=folder, env=ALONE, check=True, capture_output=True
    )
    return 1e3 * (time.perf_counter() - began)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_nothing.py").write_text("def test_nothing(): pass\n")
        pairs = [{arm: milliseconds(folder, *ARMS[arm]) for arm in random.sample(list(ARMS), 2)} for _ in range(PAIRS)]
    low, middle, high = median_interval([pair["with"] - pair["without"] for pair in pairs])
    print(json.dumps({"pairs": PAIRS, "added_ms": round(middle, 1), "interval_ms": [round(low, 1), round(high, 1)]}))


if __name__ == "__main__":
    main()
