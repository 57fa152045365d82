"""Gathering the tests' results, and writing what comes of them. Under xdist only the controller writes."""

import dataclasses
import json
import os
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pytest

from pytest_kernelpro.check.environment import CPU_ARCH, Environment
from pytest_kernelpro.errors import ConfigError, PatchError
from pytest_kernelpro.gate import baseline
from pytest_kernelpro.hooks import benchmark_adapter
from pytest_kernelpro.hooks.ending import Ending
from pytest_kernelpro.hooks.meeting import MEETING_FOLDER
from pytest_kernelpro.hooks.message import LATE_RESULTS, Borrowed, Message
from pytest_kernelpro.hooks.patch_baselines import PatchBaselines
from pytest_kernelpro.hooks.survey import SURVEY, FileSurvey
from pytest_kernelpro.hooks.unreached import Machine, Unreached
from pytest_kernelpro.jsonable import from_json
from pytest_kernelpro.keys import WORKER_VARIABLE
from pytest_kernelpro.model import TestResult
from pytest_kernelpro.own_work import own_work
from pytest_kernelpro.publish import actions
from pytest_kernelpro.report import files, terminal
from pytest_kernelpro.report.redaction import redact
from pytest_kernelpro.settings import Settings
from pytest_kernelpro.storage import scratch_folder
from pytest_kernelpro.wording import counted


class Controller:
    def __init__(self, config: pytest.Config, settings: Settings, environment: Environment | None = None) -> None:
        self._config, self._settings, self._environment = config, settings, environment
        self.files: Sequence[FileSurvey] = ()
        self.warnings: list[str] = []
        self.ending = Ending()
        # The files that --kernelpro-candidate changes.
        self.given_paths: Sequence[str] = ()
        self._problems: Sequence[str] = ()
        self._borrowed: dict[str, list[Borrowed]] = {}
        self._is_finished = False
        self._results: dict[str, TestResult] = {}
        self._updates: dict[Path, baseline.Baseline] = {}
        # By test file, the names that it defines.
        self._defined: dict[Path, list[str]] = {}
        self._with_known_gaps: set[str] = set()
        self._lines: list[str] = []
        self._errors: list[str] = []
        self._annotations: list[str] = []

    @property
    def _writes(self) -> bool:
        return not hasattr(self._config, "workerinput") and not self._config.option.collectonly

    def pytest_report_header(self) -> list[str]:
        if targets := self._settings.target:
            return [f"kernelpro: compiling for {', '.join(targets)} with no GPU; results are not checked"]
        return []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Only the process that ran a test has imported its file."""
        report = yield
        if self._settings.update and item.path not in self._defined:
            self._defined[item.path] = names = list(getattr(getattr(item, "module", None), "__dict__", ()))
            report.kernelpro_defined = json.dumps([str(item.path), names])  # type: ignore[attr-defined]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if defined := getattr(report, "kernelpro_defined", None):
            test_file, names = json.loads(defined)
            self._defined[Path(test_file)] = names
        if not self._writes or (message := Message.take_from(report)) is None:
            return
        del report.kernelpro
        if message.usage_error:
            self._errors = [message.usage_error]
            return
        self._results[message.result.id] = message.result
        if message.has_known_gaps:
            self._with_known_gaps.add(message.result.id)
        benchmark_adapter.submit(self._config, message.result, message.params)
        self._borrowed.setdefault(message.test_file, []).extend(message.borrowed)
        # After a failed subtest it may have launched only part of what it should.
        if message.entries and (report.failed or report.nodeid not in self.ending.failures):
            self._updates.setdefault(Path(message.test_file), {})[message.name] = message.entries

    def _unreached(self) -> list[Unreached]:
        if self._environment is None:
            return []
        machine = Machine(self._environment.gpu_arches, CPU_ARCH)
        return [Unreached(file, machine, self._settings, self._environment.rules) for file in self.files]

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self) -> Generator[None, Any, Any]:
        """A run that is cut short raises here, and says nothing about the tests that it has not reached."""
        outcome = yield
        self._is_finished = True
        try:
            for unreached in self._unreached() if self._writes and not self._errors else ():
                for result, is_known in unreached.results(self._borrowed.get(unreached.file.path, ())):
                    self._add_unreached(result, is_known)
        except ConfigError as error:
            self._errors.append(str(error))
        return outcome

    def _add_unreached(self, result: TestResult, is_known: bool) -> None:
        """One that blocks is reported as a failed test, so that pytest and its other plugins count it."""
        while result.id in self._results:
            result = dataclasses.replace(result, id=f"{result.id} (as recorded)")
        self._results[result.id] = result
        if is_known:
            self._with_known_gaps.add(result.id)
        if result.blocked_by:
            file, _, name = result.id.partition("::")
            place, hook = (file, None, name), self._config.hook
            hook.pytest_runtest_logstart(nodeid=result.id, location=place)
            text = actions.for_this_log(terminal.failure_text(result))
            hook.pytest_runtest_logreport(report=pytest.TestReport(result.id, place, {}, "failed", text, "call"))
            hook.pytest_runtest_logfinish(nodeid=result.id, location=place)

    @cached_property
    def _meeting_folder(self) -> Path:
        cleanup = ExitStack()
        self._config.add_cleanup(cleanup.close)
        return cleanup.enter_context(scratch_folder())

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[MEETING_FOLDER] = str(self._meeting_folder)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str) -> None:
        """Its worker sent no result. Left out, it would pass unseen in a merged report."""
        lost = TestResult(crashitem, "not-checked", reasons=("its xdist worker crashed",))
        self._results[crashitem] = dataclasses.replace(self._results.get(crashitem, lost), passed=False)

    def replace_results(self, late: Iterable[str]) -> None:
        """Results as JSON, from searches that ran after the last test."""
        for text in late:
            result = from_json(TestResult, json.loads(text))
            self._results[result.id] = result

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object) -> None:
        """A worker of xdist has ended. One that crashed has no output."""
        output = getattr(node, "workeroutput", {})
        self.replace_results(output.get(LATE_RESULTS, ()))
        if SURVEY in output:
            self.files = [from_json(FileSurvey, file) for file in json.loads(output[SURVEY])]

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if not self._writes or (exitstatus == pytest.ExitCode.USAGE_ERROR and not self._results):
            return
        for write in () if self._errors else (self._update, partial(self._write, session)):
            try:
                with own_work():
                    write()
            except (ConfigError, OSError) as error:  # a baseline that cannot be written must not cost the patches
                self._errors.append(str(error))
        if self._errors:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def _update(self) -> None:
        if not self._settings.update:
            return
        if self._settings.pr:  # a pull request starts from the baselines as they are committed
            self._write_baselines()
            return
        patches = None
        try:
            patches = PatchBaselines(self._config.rootpath, list(self._results.values()))
        except PatchError as error:
            self._lines.append(f"a patch may not apply, since a baseline was edited during the run: {error}")
        self._write_baselines()
        if patches:
            self._results = {name: patches.rebased(result) for name, result in self._results.items()}

    def _write_baselines(self) -> None:
        """On a patched tree only what the patch changes is written, because it becomes part of the patch."""
        is_patched = bool(os.environ.get(WORKER_VARIABLE))
        surveyed = {Path(unreached.file.path): unreached for unreached in self._unreached()}
        for test_file in sorted(self._updates.keys() | surveyed.keys()):
            path, updates = baseline.path_for(test_file), self._updates.get(test_file, {})
            if not updates and not path.exists():
                continue
            dropped: list[str] = []
            revise: Callable[[baseline.Baseline], baseline.Baseline] = dict
            if unreached := surveyed.get(test_file):
                updates = unreached.recorded_skips() | updates
                revise = partial(unreached.revised, dropped=dropped, is_finished=self._is_finished)
            defined = self._defined.get(test_file) if test_file in self._updates else None
            if baseline.merge_into(test_file, updates, defined, revise=revise, keep_format=is_patched):
                done = "written" if path.exists() else "removed"
                self._lines.append(f"baseline {done}: {self._shown(path)} (commit it)")
            if dropped:
                more = f" and {len(dropped) - 1} more" if len(dropped) > 1 else ""
                self._lines.append(f"  no longer gated: {dropped[0]}{more}")
            baseline.let_git_merge(path.parent)

    def _write(self, session: pytest.Session) -> None:
        settings = self._settings
        if self._with_known_gaps:
            self._lines.append(
                f"the baseline records a skip or a gap for {counted(len(self._with_known_gaps), 'test')}"
            )
        folder = self._config.rootpath / settings.report
        self._results = {name: self.ending.with_late_failure(self._results[name]) for name in sorted(self._results)}
        results = list(self._results.values())
        compared = any(result.outcome == "checked" for result in results) or self._with_known_gaps
        is_vacuous = not results or (settings.all and not settings.update and not compared)
        errors = list(self._errors)
        if is_vacuous and settings.strict and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
            errors.append("it is strict, and nothing was compared with a baseline")
        if self._errors:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        ending = self.ending.of(session, self._results, errors)
        self._problems = [problem for problem in ending.problems if problem not in errors]
        results = files.write_report(folder, results, settings.target, self._config.rootpath, ending)
        self._results = {result.id: result for result in results}
        for result in results:
            self._config.hook.pytest_kernelpro_result(result=result)
        self._lines.append(f"report: {self._shown(folder / files.PAGE)}")
        if settings.candidate and not any(result.candidates for result in results):
            self._lines.append(f"{settings.candidate} was NOT judged: {self._why_not_judged(results)}")
        if (settings.ask or settings.tell) and not any(result.searches for result in results):
            why = "the run failed" if self._problems else "no passing test has optimize=True"
            self._lines.append(f"NO PROMPT was written and no reply read: {why}")
        if results and is_vacuous:
            self._lines.append("NOTHING WAS CHECKED in full: record a baseline with --kernelpro-update")
        if os.environ.get(WORKER_VARIABLE):  # the gate on a candidate's tree is not this job's verdict
            return
        if actions.is_running():
            self._annotations = actions.annotations(results, self._config.rootpath)
        if problem := actions.write_step_summary(results, settings.target, list(map(redact, ending.problems))):
            self._lines.append(problem)
        # A blocked test keeps its own exit status.
        publishes = settings.pr and not self.ending.is_cancelled
        if publishes and not self._open_pull_requests(results, folder) and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def _why_not_judged(self, results: Sequence[TestResult]) -> str:
        if self._settings.target:
            return "that takes running the kernel, which --kernelpro-target does not"
        if any(search.function for result in results for search in result.searches):
            return "the reason is above"
        if not self._is_finished:
            return "the run did not come to its end"
        return (
            f"it changes {', '.join(self.given_paths)}, which no passing test "
            "with the fixture or optimize=True has among its sources; see the marker's sources="
        )

    def _open_pull_requests(self, results: list[TestResult], folder: Path) -> bool:
        """Whether nothing failed."""
        from pytest_kernelpro.publish.pull_requests import Outcome, publish

        try:
            outcomes = list(publish(results, self._config.rootpath, self._shown(folder), self._settings.max_open_prs))
        except ConfigError as error:
            outcomes = [Outcome(str(error), failed=True)]
        self._lines += [f"ERROR: kernelpro: {outcome.text}" if outcome.failed else outcome.text for outcome in outcomes]
        return not any(outcome.failed for outcome in outcomes)

    def _shown(self, path: Path) -> Path:
        cwd = self._config.invocation_params.dir
        return path.relative_to(cwd) if path.is_relative_to(cwd) else path

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if not self._lines and not self._errors:
            return
        terminalreporter.section("kernelpro")
        folder = self._shown(self._config.rootpath / self._settings.report)
        verbose = self._config.option.verbose > 0
        results = list(self._results.values())
        summary = terminal.summary(results, folder, verbose=verbose, problems=self._problems) if self._lines else ()
        for line in (*summary, *self.warnings, *self._lines):
            terminalreporter.line(actions.for_this_log(line))
        for line in self._annotations:
            terminalreporter.line(line)
        for error in self._errors:
            terminalreporter.line(actions.for_this_log(f"ERROR: kernelpro: {error}"), red=True)
