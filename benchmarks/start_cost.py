"""What the plugin adds to pytest's start when --kernelpro is not given."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from pytest_kernelpro.measure.paired import median_interval

PAIRS = 60
# Any -p makes pytest scan the installed packages, as it does by itself in a normal run, so both arms have one.
ARMS = {"with": ("-p", "kernelpro"), "without": ("-p", "empty")}
# Other plugins would only add noise.
ALONE = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
# Timed from inside, since starting Python and importing pytest is the same in both arms and most of the noise.
TIMED = "import sys, time, pytest; t = time.process_time(); assert not pytest.main(); print(time.process_time() - t)"


def milliseconds(folder: str, *flags: str) -> float:
    command = [sys.executable, "-c", TIMED, "-q", *flags]
    done = subprocess.run(command, cwd=folder, env=ALONE, check=True, capture_output=True, text=True)
    return 1e3 * float(done.stdout.split()[-1])


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_nothing.py").write_text("def test_nothing(): pass\n")
        Path(folder, "empty.py").touch()
        pairs = [{arm: milliseconds(folder, *ARMS[arm]) for arm in random.sample(list(ARMS), 2)} for _ in range(PAIRS)]
    low, middle, high = median_interval([pair["with"] - pair["without"] for pair in pairs])
    print(
        json.dumps({"pairs": PAIRS, "added_cpu_ms": round(middle, 1), "interval_ms": [round(low, 1), round(high, 1)]})
    )


if __name__ == "__main__":
    main()
