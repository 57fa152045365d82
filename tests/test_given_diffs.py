"""--kernelpro-candidate with diffs as git and diff really write them."""

import subprocess

import pytest

from pytest_kernelpro.errors import PatchError
from pytest_kernelpro.optimise.given_diff import read_given
from pytest_kernelpro.patch import MAX_DIFF_BYTES, apply_diff, make_diff

OLD, NEW = "a = 1\nb = 2\nc = 3\n", "a = 1\nb = 4\nc = 3\n"
SET_UP = """
git() { command git -c user.name=a -c user.email=a@b.invalid -c commit.gpgsign=false "$@"; }
edit() { sed -i "s/b = ./b = $1/" "${2:-ops/kernel.py}"; }
git init -q ..; git add .; git commit -qm First; first=$(git rev-parse HEAD)
trap 'git reset -q --hard $first' EXIT
"""
SERIES = "edit 3; git commit -qam One; edit 4; git commit -qam $'Two\\n\\n@@ a\\n- b\\n+ c\\nrename from d';"


@pytest.fixture
def given(tmp_path):
    """pytest's root is a subfolder of the repository."""
    (root := tmp_path / "top/python").joinpath("ops").mkdir(parents=True)
    (root / "ops/kernel.py").write_text(OLD)
    (tmp_path / "link").symlink_to(root)

    def given(script, cwd="."):
        done = subprocess.run(["bash", "-c", SET_UP + script], cwd=root, capture_output=True)
        assert not done.stderr
        (tmp_path / "given.diff").write_bytes(done.stdout)
        return apply_diff(root, read_given(root, root / cwd, str(tmp_path / "given.diff")))

    return given


@pytest.mark.parametrize(
    "script",
    [
        "edit 4; git diff",
        "edit 4; git diff --relative --no-prefix",
        "edit 4; git diff | sed '/^[ -][a-c] /s/$/  /'",
        f"{SERIES} git format-patch -2 --stdout",
        f"{SERIES} git format-patch -2 --stdout --no-signature --cover-letter",
        f"{SERIES} git log -2 -p --reverse",
        "cp ops/kernel.py ops/kernel_new.py; edit 4 ops/kernel_new.py; diff -u ops/kernel.py ops/kernel_new.py",
        "cp ops/kernel.py ../../new.py; edit 4 ../../new.py; diff -u $PWD/ops/kernel.py $PWD/../../new.py",
        "cp ops/kernel.py ../../new.py; edit 4 ../../new.py; git diff --no-index $PWD/ops/kernel.py ../../new.py",
        "cp ops/kernel.py new.py; edit 4 new.py; diff -u $PWD/../../link/ops/kernel.py new.py",
        "cp ops/kernel.py ops/kernel.py.orig; edit 4; diff -u ops/kernel.py.orig ops/kernel.py",
        "cp -r . ../../old; cp -r . ../../new; (cd ../..; edit 4 new/ops/kernel.py; diff -ru old new)",
        "mkdir __kernelpro__; echo {} > __kernelpro__/test_k.json; git add .; edit 4; git diff HEAD",
    ],
)
def test_each_means_the_same_change(given, script):
    assert given(script) == {"ops/kernel.py": NEW}


def test_paths_may_start_where_the_user_stands(given):
    script = "cd ops; cp kernel.py new.py; edit 4 new.py; diff -u kernel.py new.py;"
    script += "mv new.py more.py; diff -u /dev/null more.py; rm more.py"
    assert given(script, cwd="ops") == {"ops/kernel.py": NEW, "ops/more.py": NEW}


def test_a_series_may_change_a_file_that_it_adds(given):
    script = "cp ops/kernel.py ops/new.py; git add .; git commit -qm One; edit 4 ops/new.py; git commit -qam Two;"
    assert given(f"{script} git format-patch -2 --stdout") == {"ops/new.py": NEW}


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("edit 4; git diff | sed 's/-1,3 +1,3/-1,1 +1,1/'", "line 7 .* correct the counts"),
        ("edit 4; git diff | sed 's/-1,3 +1,3/-1,2 +1,3/'", "line 9 .* correct the counts"),
        ("edit 4; git diff | sed 's/-1,3 +1,3/-1,9 +1,9/'", "correct the counts"),
        (f"edit 4; git diff; yes | head -c {MAX_DIFF_BYTES}", "larger than 4 MiB"),
        ("edit 4; git diff; trap - EXIT", "ops/kernel.py has the diff's change already"),
        ("edit 4; git diff --color", "--no-color"),
        (f"{SERIES} git format-patch -2", "format-patch --stdout"),
        ("git mv ops/kernel.py ops/k.py; git diff HEAD", "renames a file"),
        ("printf '\\0' > k.bin; git add .; edit 4; git diff HEAD", "changes a binary file"),
        ("cp ops/kernel.py ../x.py; edit 4; cp ops/kernel.py ../y.py; diff -u ../x.py ../y.py", "neither is a file in"),
        ("mkdir ../ops; cp ops/kernel.py ../ops; diff -u /dev/null ../ops/kernel.py", "whose folder is not in"),
        ("edit 4; git diff; git diff -R --no-prefix", "changes no source"),
    ],
)
def test_a_refusal_names_its_true_cause(given, script, message):
    with pytest.raises(PatchError, match=message):
        given(script)


def test_a_patch_file_starts_with_the_code(tmp_path):
    assert make_diff(tmp_path, {"__kernelpro__/test_k.json": "{}\n", "k.py": "a\n"}).splitlines()[1] == "+++ b/k.py"


def test_a_diff_that_concerns_no_test_names_its_files(project):
    project.write("other.py", OLD).write("kernel.py", "def double(x):\n    return x + x\n")
    project.write("test_k.py", "import torch, kernel\ndef test_k(kernelpro): kernelpro(kernel.double, torch.ones(4))")

    assert "NOT judged: it changes other.py, which no passing test" in project.judge("other.py", NEW).output
