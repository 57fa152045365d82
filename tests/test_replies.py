"""Replies as models and agents format them, and the commands that exchange them."""

import textwrap

import pytest

from pytest_kernelpro.cli import main
from pytest_kernelpro.errors import UnusableReply
from pytest_kernelpro.model import Profile
from pytest_kernelpro.proposers.agent import Mailbox
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.reply import to_proposal
from pytest_kernelpro.search.journal import Journal
from pytest_kernelpro.search.tree import Evaluation, Tree

OLD, NEW = "def f(x):\n    return x + x\n", "def f(x):\n    return 2 * x\n"
DIFF = "--- a/k.py\n+++ b/k.py\n@@ -1,2 +1,2 @@\n def f(x):\n-    return x + x\n+    return 2 * x\n"
REPLY = f"CHOSEN: multiply\nFILE: k.py\n```python\n{NEW}```\n"


@pytest.fixture
def problem(tmp_path):
    (tmp_path / "k.py").write_text(OLD)
    return Problem(tmp_path, "f", {"k.py": OLD}, None, (), "x86_64", Profile("f", "CPU", 1, ()))


@pytest.mark.parametrize(
    "reply",
    [
        REPLY.replace("```python", "``` python title=k.py"),
        REPLY.rstrip() + "`",
        textwrap.indent(REPLY, "   "),
        f"````markdown\n{REPLY}````\n",
        f"CHOSEN: multiply\n```Diff\n{DIFF}```",
        f"CHOSEN: multiply\nFILE: k.py\n```\n{DIFF}```",
    ],
    ids=["title", "longer fence", "indented", "wrapped", "capital", "unlabelled diff"],
)
def test_any_form_of_fence_gives_the_same_patch(problem, reply):
    proposal = to_proposal(problem, "agent", reply, problem.sources, {})

    assert (proposal.idea, proposal.diff) == ("multiply", DIFF)


def test_a_miscounted_diff_is_not_taken_in_part(problem):
    with pytest.raises(UnusableReply, match="correct the counts"):
        to_proposal(problem, "agent", f"```diff\n{DIFF.replace('+1,2', '+1,1')}```", problem.sources, {})


def test_a_reply_about_an_earlier_version_is_not_passed_over_in_silence(problem, tmp_path):
    def mailbox_of(version, journal):
        return Mailbox(tmp_path, version, problem, tree, journal)

    tree = Tree(Evaluation("not-faster", "", 1.0))
    with Journal(tmp_path / "old.jsonl", tree) as old, Journal(tmp_path / "new.jsonl", tree) as new:
        before, after = mailbox_of("old", old), mailbox_of("new", new)
        before.ask(1, "none")
        (tmp_path / "old-1.reply.md").write_text(REPLY, encoding="utf-16")

        assert ([proposal.diff for _, proposal in before.replies()], before.notes) == ([DIFF], [])
        assert not list(after.replies()) and "no reply was read" in after.notes[0]


def test_asking_for_no_prompt_does_not_start_a_search(capsys):
    with pytest.raises(SystemExit):
        main(["ask", "--count=0", "no_such_test.py"])
    assert "above 0" in capsys.readouterr().err
