"""Settings, rules, baselines and diffs: as people save them, and with the mistakes that people make."""

import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_kernelpro import settings as configuration
from pytest_kernelpro.diagnose.expression import Expression
from pytest_kernelpro.diagnose.rulebook import Rulebook, Subject
from pytest_kernelpro.errors import ConfigError, PatchError
from pytest_kernelpro.gate import baseline
from pytest_kernelpro.metrics import NAMES
from pytest_kernelpro.patch import apply_diff, make_diff, read_diff

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=150)
STORED = Path(__file__).parents[1] / "fixtures/formats"
RULE = """\
code: kp900
name: Too-Slow
severity: High
cause: Größe
fixes: [shrink it]
advice:
  when: time_us > 2 * floor_us
  message: "{kernel} is {time_us / floor_us:.1f} times over"
"""


def windows(text):
    return text.replace("\n", "\r\n").encode("utf-8-sig")


def test_the_marker_beats_a_flag_and_a_flag_beats_the_file(tmp_path):
    text = '[tool.kernelpro]\nbudget = 1\nmin-gain = 0.1\ntarget = ["SM_90", "sm80", 12.0]\nwaive = { KP104 = "a" }\n'
    (tmp_path / "pyproject.toml").write_bytes(windows(text))

    flagged = configuration.with_flags(configuration.from_project(tmp_path), {"budget": 2.0, "strict": None})
    marked = configuration.with_marker(flagged, {"budget": 3, "waive": {"KP105": "b"}}, "test")

    assert (flagged.budget, marked.budget, marked.min_gain) == (2, 3, 0.1)
    assert (marked.target, marked.waive) == (("sm_90", "sm_80", "sm_120"), {"KP104": "a", "KP105": "b"})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('budget = "60"', "'budget': expected a number"),
        ("budget = -1", "0 or more"),
        ("min_gain = 3", "such as 0.05 for 5%"),
        ('waive = ["KP104"]', "a reason for each rule"),
        ("max_dollars = 5", "needs the setting price"),
        ("budget = ", "line 2"),
        ("budget = 1" + "0" * 400, "'budget': .*too large"),
        ("<<<<<<< HEAD", "line 2"),
        ("rules = " + "[" * 5000 + "]" * 5000, "nested"),
        ("#" * (configuration.MAX_FILE_BYTES + 1), "larger than 4 MiB"),
        ("optimize = true", "belongs in the test's marker"),
        ("update = true", "as --kernelpro-update"),
        ('target = "H100"', "give its architecture"),
        ("[tool.pytest-kernelpro]\nstrict = true", r"\[tool.pytest-kernelpro\] would not be read"),
        ("[kernelpro]\nstrict = true", r"\[kernelpro\] would not be read"),
        ("[tool.kernelpor]\nstrict = true", r"\[tool.kernelpor\] would not be read"),
        ("[tol.kernalpro]\nstrict = true", r"\[tol.kernalpro\] would not be read"),
        ("[tool.pytest.ini_options.kernelpro]", "would not be read"),
        ('ray_address = "head"', 'expected "auto", "host:port"'),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_setting(tmp_path, line, message):
    (tmp_path / "pyproject.toml").write_text(f"[tool.kernelpro]\n{line}\n")
    with pytest.raises(ConfigError, match=rf"pyproject\.toml.*{message}"):
        configuration.from_project(tmp_path)


def test_settings_are_found_above_the_root_or_the_tests_but_not_outside_the_repository(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name / "tests").mkdir(parents=True)
        others = "[tool.kernels.dependencies]\n[tool.kernprof]\nview = true\n"
        (tmp_path / name / "pyproject.toml").write_text(f'{others}[tool.kernelpro]\nstrict = true\nrules = "own"')
    (tmp_path / "a/tests/pyproject.toml").write_text("[tool.ruff]")
    (tmp_path / "a/vendored/.git").mkdir(parents=True)

    above = configuration.from_project(tmp_path / "a/tests")
    assert (above.strict, above.rules) == (True, (str(tmp_path / "a/own"),))
    assert configuration.from_project(tmp_path, [tmp_path / "a/tests/test_x.py"]) == above
    assert not configuration.from_project(tmp_path / "a/vendored").strict
    with pytest.raises(ConfigError, match="both have"):
        configuration.from_project(tmp_path, [tmp_path / "a", tmp_path / "b"])


def test_a_dependency_of_the_same_name_is_no_setting_and_a_tilde_is_home(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text('[tool.uv.sources]\npytest-kernelpro = { path = "vendor" }\n')
    monkeypatch.setenv("HOME", "/home/ann")

    flagged = configuration.with_flags(configuration.from_project(tmp_path), {"report": "~/r", "candidate": "~/c"})

    assert (flagged.report, flagged.candidate) == ("/home/ann/r", "/home/ann/c")


def test_the_documented_rule_blocks_and_is_found_under_names_with_underscores(tmp_path):
    page = (Path(__file__).parents[1] / "docs/diagnosis.md").read_text(encoding="utf-8")
    (tmp_path / "rule.yaml").write_text(
        page.partition("```yaml")[2].partition("```")[0].replace("-launches", "_launches")
    )
    rules = Rulebook([tmp_path], select=["many_launches"])
    was, now = (Subject("k", {"arch": "sm_90", "launches": count}) for count in (4, 5))
    (expected,) = configuration.with_marker(configuration.Settings(), {"expect": "few_launches"}, "test").expect

    assert [finding.code for finding in (*rules.regressions(was, now), *rules.unmet(expected, [now]))] == ["KP900"] * 2


def test_a_users_rule_runs_and_a_missing_metric_is_not_zero(tmp_path):
    (tmp_path / "meine Regel.YAML").write_bytes(windows(RULE))
    rules = Rulebook([tmp_path], ignore=["far-from-roofline"])

    (finding,) = rules.advice(Subject("k", {"kernel": "k", "time_us": 30, "floor_us": 10}), "memory-bound")

    assert (finding.code, finding.message, finding.blocks) == ("KP900", "k is 3.0 times over", False)
    assert rules.advice(Subject("k", {"kernel": "k", "time_us": 30}), "memory-bound") == []


def test_rules_are_found_in_subfolders_that_are_not_hidden(tmp_path):
    for folder, code in {"a/b": "kp900", "c": "kp901", ".old": "kp902"}.items():
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "rule.yml").write_text(RULE.replace("kp900", code))
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert [rule.code for rule in Rulebook([tmp_path], select=["KP9"])] == ["KP900", "KP901"]

    (tmp_path / "c/rule.yml").write_text(RULE.replace("High", "low"))
    assert Rulebook([tmp_path, tmp_path / "c"]).find("KP900").severity == "low"
    with pytest.raises(ConfigError, match=r"c/rule\.yml: KP900 is also the code of"):
        Rulebook([tmp_path])
    with pytest.raises(ConfigError, match="absent: No such file"):
        Rulebook([tmp_path / "absent"])


def test_a_memory_bound_kernel_gets_no_tensor_core_advice():
    subject = Subject("k", {"kernel": "k", "arch": "sm_90", "origin": "triton", "scalar_dot": "matrix"})

    assert [finding.code for finding in Rulebook().advice(subject, "compute-bound")] == ["KP101"]
    assert Rulebook().advice(subject, "memory-bound") == []


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("time_us >", "time_ms >", r":7: 'when': unknown metric 'time_ms'; did you mean 'time_us'\?"),
        ("2 * floor_us", "open('x')", ":7: .*not allowed"),
        ("2 * floor_us", "floor_us.real.imag", ":7: .*not allowed"),
        ("2 * floor_us", "9 ** 9 ** 9", ":7: .*not allowed"),
        ("2 * floor_us", "-" * 100 + "1", ":7: .*nested"),
        ("severity", "severty", ":3: unknown key 'severty'; did you mean 'severity'"),
        ("cause: Größe\n", "", ":1: 'cause' is missing"),
        ("advice:\n  when: time_us > 2 * floor_us", "regression:\n  when: now.time_us > 2", ":7: .*is in no baseline"),
        (RULE[RULE.index("advice:") :], "", ": it would never fire"),
        ('"{kernel} is {time_us / floor_us:.1f} times over"', "{kernel} is slow", ":8: .*in quotes"),
        ("kp900", "900", ":1: .*KP and three digits"),
        ("[shrink it]", "[shrink it", ":6: "),
        ("[shrink it]", "[" * 5000 + "]" * 5000, ": nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_rule_fails_at_load_with_its_line(tmp_path, old, new, message):
    (tmp_path / "rule.yaml").write_text(RULE.replace(old, new))
    with pytest.raises(ConfigError, match=rf"rule\.yaml{message}"):
        Rulebook([tmp_path])


@SEEDED
@given(
    st.lists(
        st.sampled_from(
            ["time_us", "floor_us", "0", "'a'", "+", "*", "/", "<", "in", "and", "not", "(", ")", ",", "min"]
        )
    )
)
def test_any_trigger_is_refused_or_has_a_truth_value(words):
    try:
        expression = Expression(" ".join(words), NAMES)
    except ValueError as refusal:
        assert str(refusal)
    else:
        assert expression.holds({"time_us": 2.0}) in (True, False, None)


def test_a_stored_baseline_opens_whole(tmp_path):
    stored = (STORED / "baseline-1.json").read_text()
    (tmp_path / "saved.json").write_bytes(windows(stored))

    assert baseline.dumps(baseline.load(tmp_path / "saved.json")) == stored


@pytest.mark.parametrize("spelling", ["SM_90", "sm90", "9.0"])
def test_a_baselines_target_may_be_spelt_as_on_the_command_line(tmp_path, spelling):
    stored = (STORED / "baseline-1.json").read_text()
    (tmp_path / "saved.json").write_text(stored.replace('"sm_90"', f'"{spelling}"'))

    assert baseline.dumps(baseline.load(tmp_path / "saved.json")) == stored


def test_an_update_keeps_a_baselines_line_ends_and_leaves_a_bad_or_huge_one_alone(tmp_path):
    entry = {"x86_64": baseline.Entry(calls={"f": {"launches": 1, "host_syncs": 0, "transfers": 0}})}
    (test_file := tmp_path / "test_größe 1.py").write_bytes(windows("def test_a(): ...\n"))
    (path := baseline.path_for(test_file)).parent.mkdir()
    path.write_bytes(windows(baseline.dumps({"test_a[1]": entry})))
    baseline.merge_into(test_file, {"test_a[2]": entry})
    assert path.read_bytes().count(b"\r\n") == path.read_bytes().count(b"\n") and len(baseline.load(path)) == 2

    path.write_text('{"format": 3}')
    with pytest.raises(ConfigError, match="newer"):
        baseline.merge_into(test_file, {"test_a[3]": entry})
    assert path.read_text() == '{"format": 3}'

    os.truncate(path, 1 << 36)  # sparse, and far too large to read
    with pytest.raises(ConfigError, match="larger than 64 MiB"):
        baseline.merge_into(test_file, {"test_a[3]": entry})
    path.unlink()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 3', "format 3 is newer.*Upgrade"),
        ('"store_bits": 128', '"store_bits": 128, "store_bits": 32', "'store_bits' occurs twice"),
        ('"sm_90": {', '"SM_90": {}, "sm_90": {', "'sm_90' occurs twice"),
        ('"load_bits": 128', '"load_bits": "128"', "load_bits': expected a whole number.*--kernelpro-update"),
        ('"load_bits"', '"lode_bits"', "unknown trait 'lode_bits'"),
        ('"sm_90"', '"hopper"', "expected an architecture"),
        ('"tests": {', '"tests": {{', ":3: not valid JSON"),
        ('"tests": {', '"tests": ' + "[" * 100_000, "nested more than 64 deep"),
        ('"tests": {', '"x": ' + "[" * 64 + "]" * 64 + ', "tests": {', "nested more than 64 deep"),
        ('"tests": {', '"tests": {\r\n=======\r\n', ":4: unresolved merge conflict. Keep either side"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_baseline(tmp_path, old, new, message):
    (tmp_path / "bad.json").write_text((STORED / "baseline-1.json").read_text().replace(old, new))
    with pytest.raises(ConfigError, match=rf"bad\.json.*{message}"):
        baseline.load(tmp_path / "bad.json")


def test_an_update_keeps_other_tests_and_drops_only_deleted_ones(tmp_path):
    entry = {"x86_64": baseline.Entry(calls={"f": {"launches": 1, "host_syncs": 0, "transfers": 0}})}
    (test_file := tmp_path / "test_x.py").write_text("def test_a(): ...\ndef test_größe(): ...\ndef test_c(): ...")
    baseline.merge_into(test_file, {"test_a[1]": entry, "test_größe": entry})
    test_file.write_text("def test_größe(): ...\ndef test_c(): ...")

    baseline.merge_into(test_file, {"test_c": entry})

    assert list(baseline.load(baseline.path_for(test_file))) == ["test_c", "test_größe"]


TEXTS = st.lists(st.sampled_from(["a", "b", "", "-- x", "++ y", "\f", "é", "@@ -1 +1 @@"]), max_size=14)


@SEEDED
@given(TEXTS, TEXTS, st.sampled_from(["\n", "\r\n"]), st.booleans(), st.booleans())
def test_a_diff_round_trips_and_git_takes_it(tmp_path_factory, old, new, line_end, old_ends, new_ends):
    root, name = tmp_path_factory.mktemp("diff"), "my kernel é.py"
    before, after = (
        line_end.join(["first", "second", *lines]) + line_end * ends
        for lines, ends in ((old, old_ends), (new, new_ends))
    )
    (root / name).write_bytes(before.encode())
    diff = make_diff(root, {name: after})
    if before == after:
        assert diff == ""
        return

    assert apply_diff(root, diff) == {name: after}
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=diff.encode(), cwd=root, check=True)
    assert (root / name).read_bytes() == after.encode()


def test_a_diff_keeps_the_files_line_ends_and_finds_a_moved_hunk(tmp_path):
    (tmp_path / "é.py").write_bytes(windows("new\none\n\ntwo\n"))
    diff = '\ufeffdiff --git a b\n--- "a/\\303\\251.py"\n+++ "b/\\303\\251.py"\n@@ -1,3 +1,3 @@ f\n one\n\n-two\n+2\n'

    assert apply_diff(tmp_path, diff) == {"é.py": "\ufeffnew\r\none\r\n\r\n2\r\n"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_diff_as_a_shell_saves_it_keeps_the_bom_of_a_changed_first_line(tmp_path, encoding):
    (tmp_path / 'my "é".py').write_bytes(windows("one\n"))
    name = r"my \"\303\251\".py"
    (tmp_path / "saved").write_text(
        f'--- "a/{name}"\n+++ "b/{name}"\n@@ -1 +1 @@\n-one\n+ü\n', encoding, newline="\r\n"
    )

    assert apply_diff(tmp_path, read_diff(tmp_path / "saved")) == {'my "é".py': "\ufeffü\r\n"}


@pytest.mark.parametrize(
    "command", [["-c", "diff.mnemonicPrefix=true", "diff", "HEAD~"], ["format-patch", "-1", "--stdout"], ["show"]]
)
def test_a_diff_as_git_writes_it(tmp_path, command):
    def git(*arguments):
        options = ["-c", "user.name=a", "-c", "user.email=a@b.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *options, *arguments], cwd=tmp_path, text=True)

    git("init")
    for text in ("a\n", "b\n"):
        for name in ("j.py", "k.py"):
            (tmp_path / name).write_text(text)
        git("add", ".")
        git("commit", "-m", "Change\n\n- both files")

    assert apply_diff(tmp_path, git(*command), {"j.py": "a\n", "k.py": "a\n"}) == {"j.py": "b\n", "k.py": "b\n"}


def test_a_huge_diff_is_refused_without_being_read_whole(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(1 << 36)
    with pytest.raises(PatchError, match="larger than 4 MiB"):
        apply_diff(tmp_path, read_diff(tmp_path / "huge"))
    (tmp_path / "huge").unlink()


@pytest.mark.parametrize(
    ("diff", "message"),
    [
        ("hello\n", "expected a unified diff"),
        ("--- a/../k.py\n+++ b/../k.py\n@@ -1 +1 @@\n-a\n+b\n", "outside the project"),
        ("--- /dev/null\n+++ b/k.py\n@@ -0,0 +1 @@\n+b\n", "adds k.py, which exists"),
        ("--- a/k.py\n+++ /dev/null\n@@ -1 +0,0 @@\n-a\n", "deletes k.py"),
        ("--- a/k.py\n+++ b/k.py\n@@ -1 +1 @@\n-other\n+b\n", "does not match k.py"),
        ("--- a/k.py\n+++ b/k.py\n@@ -1,5 +1,5 @@\n-a\n", "ends in the middle"),
        ("--- a/k.py\n+++ b/k.py\n@@ -1 +1 @@\n-a\n+b\n@@ -x +2 @@\n+c\n", "line 6 .* not a hunk's header"),
        ("--- a/k.py\n+++ b/k.py\n@@ -1 +1 @@\n-a\n+b\n@@ def f\n+c\n", "line 6 .* not a hunk's header"),
        ("--- a/k.py\n+++ b/k.py\n@@ -1 +1 @@\n-a\n+b\n+c\n", "line 6 .* correct the counts"),
        ("--- a/k.py\n+++ b/k.py\n@@ -1 +1 @@\n-a\n+b\n\n c\n-d\n", "line 8 .* correct the counts"),
    ],
)
def test_a_bad_diff(tmp_path, diff, message):
    (tmp_path / "k.py").write_text("a\n")
    with pytest.raises(PatchError, match=message):
        apply_diff(tmp_path, diff)
