"""Replies as models and agents format them, and the commands that exchange them."""

import textwrap

import pytest

from pytest_kernelpro.cli import main
from pytest_kernelpro.errors import UnusableReply
from pytest_kernelpro.model import Profile
from pytest_kernelpro.patch import apply_diff
from pytest_kernelpro.proposers import prompt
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


@pytest.mark.parametrize(
    ("chosen", "idea"),
    [
        ("2", "tile it"),
        ("#1.", "fuse it"),
        ("1, fuse both loops.", "fuse both loops"),
        ("2) wider tiles", "wider tiles"),
        ("2 warps a row", "2 warps a row"),
        ("1.5 times fewer loads", "1.5 times fewer loads"),
    ],
)
def test_an_idea_is_named_without_its_number(problem, chosen, idea):
    reply = "IDEAS:\n1. fuse it\n2. tile it\n" + REPLY.replace("multiply", chosen)

    assert to_proposal(problem, "agent", reply, problem.sources, {}).idea == idea


def test_a_later_reply_may_change_an_added_file_which_goes_once_nothing_names_it(problem):
    def block(name, text):
        return f"FILE: {name}\n```python\n{text}```\n"

    uses, tree = "from k_fast import f\n", Tree(Evaluation("not-faster", "", 1.0))
    first = to_proposal(problem, "agent", block("k.py", uses) + block("k_fast.py", OLD), problem.sources, {})
    node = tree.add(tree.root, first, Evaluation("wrong", ""))
    shown = prompt.texts_at(problem, node)

    def files_after(reply):
        return apply_diff(problem.root, to_proposal(problem, "agent", reply, shown, {}).diff)

    assert block("k_fast.py", OLD).strip() in prompt.build(problem, node, tree, {}, "none").turn
    for reply in (block("k_fast.py", NEW), f"```diff\n{DIFF.replace('k.py', 'k_fast.py')}```"):
        assert files_after(reply) == {"k.py": uses, "k_fast.py": NEW}
    assert files_after(REPLY) == {"k.py": NEW}


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        *((name, "for its name alone") for name in ("conftest.py", "sitecustomize.py", "__init__.py", "test_k.py")),
        *((name, "place of the module") for name in ("json.py", "torch.py")),
        *((name, "not a plain name") for name in ("k.pth", ".k.py", "k.cpython-311.py", "Makefile", "k" * 300 + ".py")),
        *((name, "only beside a source") for name in ("folder/k_fast.py", "../k_fast.py", "/k_fast.py")),
        ("folder.py", "place of folder"),
        ("K.py", "place of k.py"),
        ("optional_extra.py", "what other.py imports"),
        ("config.h", "what other.cu imports or includes"),
        ("other.py", "not among the sources"),
    ],
)
def test_a_new_file_takes_the_place_of_nothing(problem, name, complaint):
    (problem.root / "folder").mkdir()
    (problem.root / "other.py").write_text("try:\n    import optional_extra\nexcept ImportError:\n    pass\n")
    (problem.root / "other.cu").write_text('#include "config.h"\n')

    with pytest.raises(UnusableReply, match=complaint):
        to_proposal(problem, "agent", f"{REPLY}FILE: {name}\n```\nx = 1\n```\n", problem.sources, {})


@pytest.mark.parametrize("mnemonic", ["true", "false"])
def test_a_new_file_in_a_diff_that_git_wrote(project, mnemonic):
    project.write("k.py", OLD).command("git", "init")
    project.command("git", "add", ".")
    project.write("k.py", NEW).write("k_fast.py", NEW).command("git", "add", "-N", "k_fast.py")
    diff = project.command("git", "-c", f"diff.mnemonicPrefix={mnemonic}", "diff").stdout
    (project.write("k.py", OLD).root / "k_fast.py").unlink()

    assert apply_diff(project.root, diff) == {"k.py": NEW, "k_fast.py": NEW}


@pytest.mark.parametrize("counts", ["-1,2 +1,1", "-1 +1", "-1,9 +1,12"])
def test_a_miscounted_diff_is_taken_whole(problem, counts):
    added = "--- /dev/null\n+++ b/k_fast.py\n@@ -0,0 +1,7 @@\n+A = 1\n"
    diff = f"{DIFF.replace('-1,2 +1,2', counts)}\n{added}"

    proposal = to_proposal(problem, "agent", f"```diff\n{diff}```", problem.sources, {})

    assert apply_diff(problem.root, proposal.diff) == {"k.py": NEW, "k_fast.py": "A = 1\n"}


def test_a_hunk_with_a_line_of_no_kind_is_not_taken_in_part(problem):
    with pytest.raises(UnusableReply, match="line 7 of the diff does not belong"):
        to_proposal(problem, "agent", f"```diff\n{DIFF}g = 1\n+h = 2\n```", problem.sources, {})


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
