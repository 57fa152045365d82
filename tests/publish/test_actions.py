import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from lent_packages import lend
from published_project import BLOCKED, WON

from pytest_kernelpro.cli import main
from pytest_kernelpro.errors import ConfigError
from pytest_kernelpro.hooks.controller import Controller
from pytest_kernelpro.model import Location, RunEnding
from pytest_kernelpro.publish import actions
from pytest_kernelpro.report.files import withdraw, write_report
from pytest_kernelpro.settings import Settings

from published_project import project as project  # isort: skip

PACKAGE = Path(actions.__file__).parents[1]


def blocked_by(**changes):
    return dataclasses.replace(BLOCKED, findings=(dataclasses.replace(BLOCKED.findings[0], **changes),))


def finish_session(project, result, exit_status=pytest.ExitCode.OK, **settings):
    """The exit status and the summary's lines, as the controller leaves them."""
    option, invocation = SimpleNamespace(collectonly=False, verbose=0), SimpleNamespace(dir=project.root)
    config = SimpleNamespace(rootpath=project.root, option=option, invocation_params=invocation)
    config.hook = SimpleNamespace(pytest_kernelpro_result=lambda result: None)
    controller, session, lines = Controller(config, Settings(**settings)), SimpleNamespace(exitstatus=exit_status), []
    session.shouldfail = False
    controller.replace_results([json.dumps(dataclasses.asdict(result))])
    controller.pytest_sessionfinish(session, exit_status)
    controller.pytest_terminal_summary(SimpleNamespace(section=lines.append, line=lambda text, **_: lines.append(text)))
    return session.exitstatus, lines


def test_a_step_annotates_the_source_line_and_adds_to_the_summary(project, tmp_path, monkeypatch):
    (tmp_path / "summary.md").write_text("earlier\n")
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(project.checkout))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    _, lines = finish_session(project, dataclasses.replace(blocked_by(), notes=("a\n::warning::b ##[error]c",)))
    [command] = [line for line in lines if line.lstrip().startswith("::") or "##[" in line]
    assert command.startswith("::error file=python/kernel.py,line=21,title=KP103 wider-operands::KP103")
    assert (tmp_path / "summary.md").read_text().startswith("earlier\n\n## kernelpro: 1 of 1 test blocked")
    assert project.github.requests == []


def test_the_flag_opens_a_pull_request(project):
    status, lines = finish_session(project, project.win(), pr=True)
    assert (status, lines[-1]) == (0, f"softsign: opened {project.github.pulls[0]['html_url']}")


@pytest.mark.parametrize(("of_the_tests", "in_the_end"), [(0, 4), (1, 1)])
def test_the_flag_without_a_token_fails_and_keeps_the_patch(project, monkeypatch, of_the_tests, in_the_end):
    monkeypatch.delenv("GITHUB_TOKEN")
    status, lines = finish_session(project, project.win(), of_the_tests, pr=True)
    assert (status, "GITHUB_TOKEN is not set" in lines[-1]) == (in_the_end, True)
    assert len(list(project.root.glob("reports/kernelpro/patches/*.patch"))) == 1


def test_asking_about_tests_that_are_not_optimised_says_why_there_is_no_prompt(project):
    _, lines = finish_session(project, dataclasses.replace(WON, searches=(), candidates=()), ask=2)
    assert "no passing test has optimize=True" in lines[-1]


def test_an_annotation_is_one_line_whatever_it_quotes(project):
    [line] = actions.annotations([blocked_by(message="5%\r\n::x", location=Location("a,b::c.py", 3))], project.root)
    assert line.startswith("::error file=a%2Cb%3A%3Ac.py,line=3,")
    assert "5%25%0D%0A::x" in line
    assert len(line.splitlines()) == 1


def test_a_line_outside_the_repository_is_annotated_on_the_test(project):
    [line] = actions.annotations([blocked_by(location=Location("/usr/lib/x.py", 3))], project.root)
    assert line.startswith("::error file=test_kernel.py,title=")


def test_annotations_are_distinct_and_within_the_limit(project):
    assert len(actions.annotations([blocked_by()] * 30, project.root)) == 1
    assert len(actions.annotations([blocked_by(message=str(n)) for n in range(30)], project.root)) == 10
    assert actions.annotations([blocked_by(waived="meant")], project.root) == []


def test_a_full_summary_is_left_as_it_is(tmp_path, monkeypatch):
    (tmp_path / "summary.md").write_text("x" * actions.MAX_SUMMARY_BYTES)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    assert "1 MiB" in actions.write_step_summary([BLOCKED], [])
    assert (tmp_path / "summary.md").stat().st_size == actions.MAX_SUMMARY_BYTES


def test_one_comment_is_kept_up_to_date_and_a_persons_copy_is_not_edited(project, tmp_path, monkeypatch):
    (tmp_path / "event.json").write_text('{"pull_request": {"number": 7}}')
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(tmp_path / "event.json"))
    for body in ("a", "b", "<!-- kernelpro summary --> pasted"):
        project.github.add_comment(body, {"login": "tester", "type": "User"})
    project.pr(BLOCKED, flags=["--comment"])
    assert "1 of 1 test blocked" in project.github.comments[-1]["body"]
    project.pr(WON, flags=["--comment"])
    _, _, pasted, ours = project.github.comments
    assert (pasted["body"].endswith("pasted"), "Nothing blocked" in ours["body"]) == (True, True)
    assert project.github.pulls == []


def test_a_comment_needs_a_pull_request_and_a_token_that_writes(project):
    with pytest.raises(ConfigError, match="--number"):
        project.pr(BLOCKED, flags=["--comment"])
    project.github.scripted["POST"].append((403, {"message": "Resource not accessible by integration"}, {}))
    status, output = project.pr(BLOCKED, flags=["--comment", "--number=7"])
    assert (status, "fork's token is read-only" in output) == (1, True)


def test_the_comment_tells_of_a_run_that_failed_or_left_no_report(project):
    clean, comment = dataclasses.replace(WON, outcome="checked"), ["pr", str(project.report), "--comment", "--number=7"]
    assert (main(comment), project.github.comments) == (4, [])

    write_report(project.report, [clean], [], ending=RunEnding(2, ("the run was interrupted",)))
    assert main(comment) == 0 and "The run failed" in project.github.comments[0]["body"]
    project.pr(clean, flags=comment[2:])
    assert "No regression" in project.github.comments[0]["body"]

    withdraw(project.report)
    assert main(comment) == 4
    (ours,) = project.github.comments
    assert "No regression" not in ours["body"] and "it left no report" in ours["body"]


def test_the_job_with_the_token_needs_only_what_the_action_installs(project, tmp_path):
    project.pr(project.win(), flags=["--dry-run"])
    action = (PACKAGE / "scaffold/templates/action.yml.j2").read_text()
    installed = re.search(r"pr \| comment\)\n.* pip install (.*)", action)[1].split()
    (lent := lend(tmp_path / "packages", installed)).joinpath(PACKAGE.name).symlink_to(PACKAGE)
    script = f"import sys; sys.path.append({str(lent)!r}); from pytest_kernelpro.cli import main; sys.exit(main())"

    for flags in ([], ["--comment", "--number=7"]):
        command = [sys.executable, "-I", "-S", "-c", script, "pr", project.report, *flags]
        done = subprocess.run(command, cwd=project.root, capture_output=True)
        assert (done.returncode, done.stderr) == (0, b"")
    assert (len(project.github.pulls), len(project.github.comments)) == (1, 1)
