"""The machine's own Chromium, started so that it makes no request. benchmarks/report_size.py uses it too."""

import shutil

PROGRAM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
_OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def launch(driver):
    return driver.chromium.launch(executable_path=PROGRAM, args=_OFFLINE)
