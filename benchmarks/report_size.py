"""How long a report of many kernels takes to write, and to open in headless Chromium. It also takes screenshots.

python benchmarks/report_size.py [RESULTS] [--kernels 500]
python benchmarks/report_size.py REPORT_FOLDER --screenshot FILE.png
"""

import argparse
import dataclasses
import itertools
import json
import runpy
import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from pytest_kernelpro.report.files import read_results, write_report

REPORT_TESTS = Path(__file__).parents[1] / "tests/report"
RECORDED = REPORT_TESTS / "recorded_results.json"
OPENINGS = 5


def seconds_to_open(browser: Browser, page_file: Path) -> float:
    """Until the page has loaded and been painted."""
    with browser.new_page(offline=True) as page:
        began = time.perf_counter()
        page.goto(page_file.as_uri())
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
        return time.perf_counter() - began


def measure(browser: Browser, source: Path, kernels: int) -> dict[str, float]:
    results, targets = read_results(source)
    copies = [
        dataclasses.replace(result, id=f"{result.id}[{number}]")
        for number, result in zip(range(kernels), itertools.cycle(results))
    ]
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        write_report(Path(folder), copies, targets)
        write_s, page_file = time.perf_counter() - began, Path(folder, "index.html")
        openings = [seconds_to_open(browser, page_file) for _ in range(OPENINGS)]
        return {
            "kernels": len(copies),
            "html_mb": round(page_file.stat().st_size / 1e6, 1),
            "write_s": round(write_s, 2),
            "median_open_s": round(statistics.median(openings), 2),
            "slowest_open_s": round(max(openings), 2),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="?", type=Path, default=RECORDED, help="a report folder or its results.json")
    parser.add_argument("--kernels", type=int, default=500, help="repeat its tests until there are this many")
    parser.add_argument("--screenshot", type=Path, help="measure nothing; save a picture of the folder's index.html")
    parser.add_argument("--height", type=int, default=1400, help="of the picture, in pixels")
    args = parser.parse_args()
    chromium = runpy.run_path(str(REPORT_TESTS / "offline_chromium.py"))
    if not chromium["PROGRAM"]:
        parser.error("Chromium is not on PATH")
    page_file = (args.results.parent if args.results.is_file() else args.results) / "index.html"
    if args.screenshot and not page_file.is_file():
        parser.error(f"there is no {page_file}; name a report folder")
    with sync_playwright() as driver:
        browser = chromium["launch"](driver)
        if args.screenshot:
            page = browser.new_page(offline=True, viewport={"width": 1200, "height": args.height})
            page.goto(page_file.resolve().as_uri())
            page.screenshot(path=args.screenshot)
        else:
            print(json.dumps(measure(browser, args.results, args.kernels)))


if __name__ == "__main__":
    main()
