"""The hooks around each marked test."""

import dataclasses
import json
import logging
import shutil
import sys
import time
import traceback
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_kernelpro.capture.inspection import loaded_libraries
from pytest_kernelpro.check.environment import CPU_ARCH, Environment
from pytest_kernelpro.check.gating import Check
from pytest_kernelpro.check.watch import Watch
from pytest_kernelpro.diagnose.rulebook import NOT_CHECKED
from pytest_kernelpro.errors import ConfigError, NotChecked
from pytest_kernelpro.gate.coverage import Coverage, with_code
from pytest_kernelpro.gate.entry import UNSETTLED, Entry
from pytest_kernelpro.gate.gaps import Gap, GapKind
from pytest_kernelpro.hooks.benchmark_adapter import wants_times
from pytest_kernelpro.hooks.meeting import MEETING_FOLDER, Meeting
from pytest_kernelpro.hooks.message import LATE_RESULTS, Borrowed, Message
from pytest_kernelpro.hooks.survey import SURVEY, Survey, name_of
from pytest_kernelpro.hooks.verdict import is_left_alone, result_of, with_coverage
from pytest_kernelpro.jsonable import from_json
from pytest_kernelpro.keys import CALL_HANDLER
from pytest_kernelpro.model import CallLaunches, TestResult
from pytest_kernelpro.optimise.floors import without_beaten_floors
from pytest_kernelpro.optimise.run_budget import RunBudget
from pytest_kernelpro.optimise.searches import Announcement, Searches
from pytest_kernelpro.own_work import own_work
from pytest_kernelpro.publish.actions import as_log_text, for_this_log
from pytest_kernelpro.report.terminal import failure_text
from pytest_kernelpro.settings import Settings, with_marker
from pytest_kernelpro.wording import code_ranges, exception_line
from pytest_kernelpro.worker.warm_parent import warm_parent

if TYPE_CHECKING:
    from pytest_kernelpro.check.counting import Counting

_log = logging.getLogger(__name__)
_SETTINGS = pytest.StashKey[Settings]()


def is_marked(item: pytest.Item) -> bool:
    return bool(item.get_closest_marker("kernelpro")) or "kernelpro" in getattr(item, "fixturenames", ())


class ItemHooks:
    def __init__(self, config: pytest.Config, environment: Environment, *, may_search: bool) -> None:
        self._config, self._environment, self._may_search = config, environment, may_search
        self._survey = Survey(config)
        config.pluginmanager.register(self._survey, "kernelpro-survey")
        self._finished: Watch | None = None
        self._usage_error = ""
        self._line_is_live = False
        self._cleanup = ExitStack()
        config.add_cleanup(self._cleanup.close)
        workers = getattr(config, "workerinput", {}).get("workercount", 1)
        self._searches = Searches(RunBudget.of(environment.settings, workers))
        # The results that counters will add advice to, after the last test.
        self._counted: dict[str, TestResult] = {}
        self._test_began = 0.0
        self._meeting: Meeting | None = None
        environment.say = self._say

    def pytest_report_header(self) -> list[str]:
        settings, lines = self._environment.settings, []
        if left_out := [rule.code for rule in self._environment.rules.unselected if rule.regression]:
            lines.append(f"kernelpro: the setting select switches off {code_ranges(left_out)}, which would block")
        if settings.uses_claude and not (settings.budget == 0 or settings.candidate or settings.target):
            lines.append(
                f"kernelpro: the sources of kernels marked optimize=True are sent to {settings.where_sources_go}"
            )
        return lines

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # so that the line of dots is finished first
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        outcome = yield
        late: dict[str, TestResult] = {}
        try:
            with own_work():
                self._count_and_search_late(late)
        finally:  # Ctrl-C must not take the searches that have ended with it
            self._clear_live_line()
            self._hand_over(self._counted | late)
        return outcome

    def _count_and_search_late(self, late: dict[str, TestResult]) -> None:
        """Counters come first, so that a search starts from them."""
        worker, others = self._meet_other_workers()
        if self._counted:
            _log.debug("reading counters")
            self._end_line()
            self._counting.run()
        if self._searches.are_waiting:
            self._end_line()
        for result in self._searches.run_waiting(worker, others):
            late[result.id] = result

    def _hand_over(self, late: dict[str, TestResult]) -> None:
        counted = (self._counting.completed(late[name]) if name in self._counted else late[name] for name in late)
        texts = [json.dumps(dataclasses.asdict(without_beaten_floors(result))) for result in counted]
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[LATE_RESULTS] = texts
        elif texts:
            self._config.pluginmanager.get_plugin("kernelpro-controller").replace_results(texts)  # type: ignore[union-attr]

    def pytest_sessionstart(self) -> None:
        if folder := getattr(self._config, "workerinput", {}).get(MEETING_FOLDER):
            self._meeting = self._cleanup.enter_context(closing(Meeting(Path(folder))))

    def _meet_other_workers(self) -> tuple[str, list[Announcement]]:
        if self._meeting is None:
            return "", []
        worker = self._config.workerinput["workerid"]  # type: ignore[attr-defined]
        self._meeting.announce(worker, self._searches.announcement(worker))
        heard = self._meeting.hear_all() if self._searches.are_waiting else []
        return worker, [from_json(Announcement, each) for each in heard]

    @cached_property
    def _counting(self) -> "Counting":
        from pytest_kernelpro.check.counting import Counting

        return Counting(self._environment)

    def _count_and_search(self, result: TestResult, check: Check, test_seconds: float) -> TestResult:
        if not any(record.awaits_counters for record in check.watch.calls):
            return self._searches.add(result, check)
        self._counting.add(check, test_seconds)
        self._counted[result.id] = self._searches.add(result, check)
        return self._counted[result.id]

    def _say(self, line: str) -> None:
        """On a terminal one line that changes; in a log, a line each."""
        _log.debug("%s", line)
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        text = as_log_text("".join(filter(str.isprintable, f"kernelpro: {line}")))
        if reporter and sys.stdout.isatty():
            reporter.ensure_newline()
            reporter.write(f"\x1b[K{text[: shutil.get_terminal_size().columns - 1]}\r", flush=True)
            self._line_is_live = True
        elif reporter:
            reporter.write_line(text)

    def _end_line(self) -> None:
        if reporter := self._config.pluginmanager.get_plugin("terminalreporter"):
            reporter.ensure_newline()
            if self._config.get_terminal_writer().width_of_current_line:  # under -q pytest leaves it open
                reporter.line("")

    def _clear_live_line(self) -> None:
        if self._line_is_live and (reporter := self._config.pluginmanager.get_plugin("terminalreporter")):
            reporter.write("\x1b[K")
        self._line_is_live = False

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        self._survey.add(items)
        try:
            marked = list(filter(self._is_watched, items))
            for item in marked:
                item.stash[_SETTINGS] = self._settings_of(item)
                self._survey.pairing(item.path)
        except ConfigError as error:
            self._stop_for(error, items)
            return
        searches = any(item.stash[_SETTINGS].optimize and item.stash[_SETTINGS].budget != 0 for item in marked)
        if searches and self._may_search and not self._environment.stand_in and not self._config.option.collectonly:
            warm_parent().preload()  # while the tests run

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Only now is it known which tests will run. A patch's gate leaves the rest of a baseline as it is."""
        try:
            files = [] if self._usage_error else list(self._survey.files(session.items, self._is_watched))
        except ConfigError as error:
            self._stop_for(error, session.items)
            return
        if not self._may_search:
            files = [dataclasses.replace(file, selected=()) for file in files if file.cases]
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[SURVEY] = json.dumps(files, default=vars)
        else:
            self._config.pluginmanager.get_plugin("kernelpro-controller").files = files  # type: ignore[union-attr]

    def _stop_for(self, error: ConfigError, items: list[pytest.Item]) -> None:
        if not hasattr(self._config, "workerinput"):
            raise pytest.UsageError(for_this_log(f"kernelpro: {error}")) from None
        # Raised in an xdist worker it would read as a crash, so it travels to the controller with the reports.
        self._usage_error = str(error)
        for item in items:
            item.add_marker(pytest.mark.skip(reason="kernelpro: usage error"))

    def _is_watched(self, item: pytest.Item) -> bool:
        if is_marked(item) or self._environment.settings.all:
            return True
        # A worker is not told of --kernelpro-all, so on a patched tree the baseline says what is gated.
        return not self._may_search and bool(self._survey.recorded(item))

    def _settings_of(self, item: pytest.Item) -> Settings:
        settings, rules = self._environment.settings, self._environment.rules
        for marker in reversed(list(item.iter_markers("kernelpro"))):
            if marker.args:
                raise ConfigError(f"{item.nodeid}: the marker takes only keyword options, such as reference=...")
            settings = with_marker(settings, marker.kwargs, item.nodeid)
        try:
            for name in settings.waive:
                rules.find(name)
            for name in settings.expect:
                rules.expecting(name)
        except ConfigError as error:
            raise ConfigError(f"{item.nodeid}: {error}") from None
        return settings if self._may_search else dataclasses.replace(settings, strict=False)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self._test_began = time.monotonic()
        if self._environment.stand_in:
            self._environment.stand_in.start_test()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        if _SETTINGS not in item.stash:
            with self._skipping_gpu_work():
                return (yield)
        _log.debug("watching %s", item.nodeid)
        with own_work():
            watch = Watch(self._environment, item.stash[_SETTINGS], item.path, time_launches=wants_times(self._config))
        self._config.stash[CALL_HANDLER] = watch.call
        try:
            with watch.watching():
                return (yield)
        finally:
            del self._config.stash[CALL_HANDLER]
            self._finished = watch

    @contextmanager
    def _skipping_gpu_work(self) -> Iterator[None]:
        """Under a target an unmarked GPU test believes that there is a GPU, and would fail or pass on garbage."""
        stand_in = self._environment.stand_in
        if stand_in:
            stand_in.refuse = lambda: pytest.skip("needs a GPU, and has no kernelpro marker")
        try:
            yield
        finally:
            if stand_in:
                stand_in.refuse = None

    # Outermost, because only the finished report tells how a unittest case or an xfail ended.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        watch, self._finished = self._finished, None
        if self._usage_error and call.when == "setup":
            Message(TestResult(item.nodeid, "not-checked"), str(item.path), usage_error=self._usage_error).attach_to(
                report
            )
        elif _SETTINGS in item.stash and (watch or (call.when == "setup" and not report.passed)):
            with own_work():
                self._finish(item, report, call.excinfo, watch)
        return report

    def _finish(
        self,
        item: pytest.Item,
        report: pytest.TestReport,
        error: pytest.ExceptionInfo[BaseException] | None,
        watch: Watch | None,
    ) -> None:
        settings, recorded, check = item.stash[_SETTINGS], self._survey.recorded(item), None
        borrowed: list[Borrowed] = []
        stopped = self._why_it_stopped(error, watch) if report.failed and error else ""
        if watch and (report.passed or stopped):
            report.outcome, report.longrepr = "passed", None
            check = self._check_of(item, watch, stopped, borrowed)
            result, gaps = self._result_of(check), check.gaps
        elif report.failed and not stopped:
            result, gaps = TestResult(item.nodeid, "not-checked", passed=False, reasons=("the test itself failed",)), []
        else:
            if stopped:
                report.outcome = "skipped"
                report.longrepr = (str(item.path), item.location[1] or 0, for_this_log(f"needs a GPU, {stopped}"))
            gaps = [self._why_not_run(report, stopped)]
            result = TestResult(item.nodeid, "not-checked", reasons=(str(gaps[0]),))
        if not (is_marked(item) or recorded) and is_left_alone(result, gaps, watch):
            return
        seen, may_fail = check.entries if check else {}, hasattr(report, "wasxfail")
        coverage = Coverage(recorded, list(seen) or self._environment.gpu_arches or [CPU_ARCH], gaps)
        result, is_known = with_coverage(
            result, coverage, settings, self._environment.rules, marked=is_marked(item), may_fail=may_fail
        )
        if check and check.is_done and self._may_search:
            result = self._count_and_search(result, check, time.monotonic() - self._test_began)
        _log.debug("%s is %s; blocked by %s; %s", result.id, result.outcome, result.blocked_by, result.reasons)
        if result.blocked_by:
            report.outcome, report.longrepr = "failed", for_this_log(failure_text(result))
            vars(report).pop("wasxfail", None)  # or pytest would not count the failure
        # Under --kernelpro-strict a partly checked test fails, and what was seen of it is still worth recording.
        records = settings.update and set(result.blocked_by) <= {NOT_CHECKED} and bool(seen or gaps)
        entries = coverage.updated(seen, accept=settings.all, may_fail=may_fail) if records else {}
        params = getattr(getattr(item, "callspec", None), "params", None)
        plain = params and {
            name: value if isinstance(value, int | float | str) else repr(value) for name, value in params.items()
        }
        message = Message(result, str(item.path), self._labelled(entries, item), plain, has_known_gaps=is_known)
        dataclasses.replace(message, name=name_of(item), borrowed=tuple(borrowed)).attach_to(report)

    def _check_of(self, item: pytest.Item, watch: Watch, stopped: str, borrowed: list[Borrowed]) -> Check:
        def lookalike(seen: Entry, arch: str) -> Entry | None:
            if found := self._survey.lookalike(item, seen, arch):
                borrowed.append(Borrowed(*found[1:]))
            return found[0] if found else None

        recorded = self._survey.recorded(item)
        check = Check(item.nodeid, watch, with_code(recorded), stopped, lambda: self._run_again(item))
        check.accepted_because = "" if self._may_search else "the patch updates the baseline"
        if UNSETTLED not in recorded:
            check.lookalike = lookalike
        return check

    def _labelled(self, entries: dict[str, Entry], item: pytest.Item) -> dict[str, Entry]:
        case = self._survey.cases(item.path).get(name_of(item), "")
        return {arch: dataclasses.replace(e, case=case, unmarked=not is_marked(item)) for arch, e in entries.items()}

    def _result_of(self, check: Check) -> TestResult:
        try:
            return result_of(check, lambda: self._other_commit)
        except Exception as error:  # a fault of the plugin's must neither end the whole run nor pass as a check
            _log.debug("checking a test failed", exc_info=True)
            where = traceback.extract_tb(error.__traceback__)[-1]
            reason = f"kernelpro itself failed at {Path(where.filename).name}:{where.lineno}: {exception_line(error)}"
            check.entries.clear()
            check.gaps.clear()
            check.is_done = False
            return TestResult(check.test_id, "not-checked", reasons=(reason,), findings=tuple(check.watch.findings))

    @cached_property
    def _other_commit(self) -> Path:
        from pytest_kernelpro.publish.checkout import checked_out

        root, ref = self._environment.project.root, str(self._environment.settings.against)
        try:
            return self._cleanup.enter_context(checked_out(root, ref, submodules=True))
        except ConfigError as error:
            raise NotChecked(f"it was not timed against {ref}: {error}") from None

    def _why_it_stopped(self, error: pytest.ExceptionInfo[BaseException], watch: Watch | None) -> str:
        """Empty for a real failure."""
        stand_in, project = self._environment.stand_in, self._environment.project
        if stand_in is None:
            return ""
        native = bool((watch and watch.settings.binaries) or loaded_libraries(project))
        if not stand_in.is_for_want_of_a_gpu(error.value, native_launches=native):
            return ""
        own = [entry for entry in error.traceback if project.relative(entry.path)] or list(error.traceback)
        place = f"{project.relative(own[-1].path) or own[-1].path}:{own[-1].lineno + 1}"
        return f"at {place}: {exception_line(error.value, 120)}"

    def _why_not_run(self, report: pytest.TestReport, stopped: str) -> Gap:
        if stopped:
            return Gap.of(GapKind.STOPPED, f"its set-up needs a GPU, {stopped}", "set-up")
        if hasattr(report, "wasxfail"):
            return Gap.of(GapKind.XFAIL, "the test is expected to fail")
        reason = str(report.longrepr[2]).removeprefix("Skipped: ") if isinstance(report.longrepr, tuple) else ""
        hint = "" if self._environment.gpu_arches else "; --kernelpro-target=sm_90 checks GPU code without a GPU"
        return Gap.of(GapKind.SKIPPED, f"skipped ({reason}){hint}")

    def _run_again(self, item: pytest.Item) -> list[CallLaunches] | None:
        settings = dataclasses.replace(item.stash[_SETTINGS], optimize=False, against=None)
        watch = Watch(self._environment, settings, item.path)
        try:
            with watch.watching():
                item.runtest()
        except (Exception, pytest.fail.Exception):  # it cannot run twice, so the first count stands
            _log.debug("a test cannot run twice", exc_info=True)
            return None
        return watch.recorder.calls()
