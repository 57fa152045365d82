"""Runs the commands of docs/tutorial.md in the current folder, and looks for the output that it shows.

    python .ci/tutorial.py [--install]

Without --install the first block is left out, and the `pytest` on the PATH is used.
"""

import re
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1]
STEP = re.compile(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
END_OF_STEP = "=== end of step ==="


def main() -> None:
    text = (SOURCE / "docs/tutorial.md").read_text().replace("/path/to/pytest-kernelpro", str(SOURCE))
    steps = STEP.findall(text)
    if "--install" not in sys.argv:
        steps[0] = (f"SOURCE={SOURCE}\n", "")
    script = "".join(f"{commands}echo '{END_OF_STEP}'\n" for commands, _ in steps)
    output = subprocess.run(["bash", "-c", script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    print(output)
    for (commands, shown), printed in zip(steps, output.split(END_OF_STEP), strict=False):
        if missing := [line for line in shown.splitlines() if line not in printed]:
            raise SystemExit(f"These commands did not print {missing}:\n{commands}")
    if output.count(END_OF_STEP) != len(steps):
        raise SystemExit("The shell ended before the last step")


if __name__ == "__main__":
    main()
