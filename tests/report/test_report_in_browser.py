import dataclasses

import offline_chromium
import pytest
from report_samples import AWKWARD, BLOCKED, WON, with_every_text, with_everything, with_win

from pytest_kernelpro.diagnose.rulebook import Rulebook, Subject
from pytest_kernelpro.model import Reading
from pytest_kernelpro.report.files import write_report

playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")


@pytest.fixture(scope="module")
def browser():
    if not offline_chromium.PROGRAM:
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield offline_chromium.launch(driver)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. Any console message, dialog or request fails the test."""
    complaints, pages = [], []
    url = (tmp_path / "index.html").as_uri()

    def show(results, **options):
        write_report(tmp_path, results, [])
        pages.append(page := browser.new_page(offline=True, **options))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: complaints.append(str(what)))
        page.on("request", lambda request: request.url == url or complaints.append(request.url))
        page.goto(url)
        return page

    yield show
    for page in pages:
        page.close()
    assert complaints == []


def timed(name, median_us):
    return dataclasses.replace(WON, id=name, profiles=(dataclasses.replace(WON.profiles[0], median_us=median_us),))


def listed(page):
    return page.locator("#overview tbody tr:visible a").all_inner_texts()


def test_the_verdict_and_the_blocked_test_come_first(show):
    page = show([WON, BLOCKED])
    assert page.inner_text("h1") == "1 of 2 tests blocked"
    assert listed(page) == [BLOCKED.id, WON.id]
    assert "kernel.py:21  total = tl.dot(a.to(tl.float32)" in page.inner_text(".finding.blocks")


def test_a_kernel_has_its_plots_tree_diff_and_gaps(show):
    page = show([with_everything()])
    titles = ["Roofline: memory-bound", "Times in verification", "Best so far", "Timeline of one call, 38.0 µs"]
    assert page.locator("h4").all_inner_texts() == titles
    assert page.inner_text(".diff .added").strip() == "+@torch.compile"
    assert page.locator(".compact tr", has_text="77").first.inner_text().split()[::2] == ["HGMMA", "77"]
    nodes = page.locator(".tree summary").all_inner_texts()
    assert [node.split()[0] for node in nodes] == ["#1", "#2", "#3", "#5", "#4", "#6", "#7"]
    assert "no baseline for x86_64" in page.inner_text(".gaps")


def test_a_screened_speed_up_is_never_shown_as_proven(show):
    page = show([with_everything()])
    assert "screened only about 9.00×" in page.locator(".tree summary").nth(1).inner_text()
    assert "4.53×" in page.inner_text("header")
    assert "9.00" not in page.inner_text("header") + page.inner_text("#overview")


def test_sorting_by_keyboard_is_numeric_and_puts_the_unmeasured_last(show):
    page = show([timed("a", 900.0), BLOCKED, timed("b", 10_000.0), timed("c", 0.5)])
    page.get_by_role("button", name="Time").press("Enter")
    assert listed(page) == ["c", "a", "b", BLOCKED.id]
    page.keyboard.press("Enter")
    assert listed(page) == ["b", "a", "c", BLOCKED.id]


def test_filters_hide_rows_and_their_sections(show):
    page = show([WON, BLOCKED])
    page.keyboard.press("Tab")
    page.keyboard.type("kp301")
    assert listed(page) == page.locator("h2:visible").all_inner_texts() == [WON.id]
    page.fill("#filter", "")
    page.select_option("#status", "blocked")
    assert (listed(page), page.inner_text("#shown")) == ([BLOCKED.id], "1 of 2 shown")


def test_a_link_opens_its_closed_section(show):
    page = show([timed(f"test_{number}", 1.0) for number in range(7)])
    assert not page.is_visible("#test-7 .diff")
    page.get_by_role("link", name="test_6").press("Enter")
    assert page.is_visible("#test-7 .diff")


@pytest.mark.parametrize("copies", [1, 3], ids=["open", "built on demand"])
def test_outside_text_stays_text(show, copies):
    page = show([with_every_text(result, AWKWARD) for result in (with_everything(), BLOCKED)] * copies)
    for summary in page.locator(".test:not([open]) > summary").element_handles():
        summary.press("Enter")
    playwright.expect(page.locator(".diff")).to_have_count(copies)
    assert AWKWARD in page.locator(".diff").last.text_content()
    assert page.locator("img").count() == 0
    assert page.locator("script").count() == 1
    assert page.locator("h2").first.text_content() == BLOCKED.id + AWKWARD


def test_nothing_overflows_a_phone(show):
    page = show([with_everything(), dataclasses.replace(BLOCKED, id="x" * 300)], viewport={"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_dark_mode_follows_the_system(show):
    def red_of_background(scheme):
        colour = show([WON], color_scheme=scheme).evaluate("getComputedStyle(document.body).backgroundColor")
        return int(colour.removeprefix("rgb(").split(",")[0])

    assert red_of_background("dark") < 50 < 200 < red_of_background("light")


def test_it_reads_without_scripts(show):
    page = show([WON] * 6, java_script_enabled=False)
    page.locator("#test-6 > summary").press("Enter")
    assert page.is_visible("#test-6 .diff")
    assert not page.is_visible("#filter")


def test_an_empty_run_is_not_called_clean(show):
    assert show([]).inner_text("h1") == "Nothing was checked"


def test_a_patch_shows_its_code_and_keeps_its_baseline_folded(show):
    baseline = '--- a/__kernelpro__/test_k.json\n+++ b/__kernelpro__/test_k.json\n@@ -1 +1 @@\n-"old"\n+"new"\n'
    code = "--- a/k.py\n+++ b/k.py\n@@ -1 +1 @@\n--- slow\n+++ fast\n"
    page = show([with_win(WON, diff=baseline + code)])

    assert [diff.text_content() for diff in page.locator(".diff:visible").all()] == [code]
    page.click("text=Its change to the baseline")
    assert [diff.text_content() for diff in page.locator(".diff:visible").all()] == [code, baseline]


def test_a_blocked_kernel_shows_what_it_was_and_only_its_own_past(show):
    (kernel,) = BLOCKED.kernels
    was = Reading(kernel.reading.traits | {"tensor_cores": "HGMMA bf16"})
    findings = Rulebook().regressions(*(Subject.of(kernel.name, kernel.arch, each) for each in (was, kernel.reading)))
    others = (dataclasses.replace(kernel, arch="sm_80"), dataclasses.replace(kernel, reading=was))
    page = show([dataclasses.replace(BLOCKED, findings=tuple(findings), kernels=(kernel, *others))])

    headings = [row.locator("th").all_inner_texts() for row in page.locator("tr:has(th:text-is('Trait'))").all()]
    assert headings == [["Trait", "Was", "Now"], ["Trait", "Now"], ["Trait", "Now"]]
    now = kernel.reading.traits["tensor_cores"]
    assert page.locator(".changed td").all_inner_texts() == ["tensor cores changed", "HGMMA bf16", now]
