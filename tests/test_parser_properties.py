"""Seeded properties of the parsers of SASS, disassembly, diffs and triggers. Listings start from real recordings."""

import contextlib
import functools
import gzip
import operator
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_kernelpro.diagnose.expression import Expression
from pytest_kernelpro.errors import NotChecked, PatchError
from pytest_kernelpro.patch import apply_diff, make_diff
from pytest_kernelpro.targets.cpu import objdump
from pytest_kernelpro.targets.cpu.cpu_traits import read_cpu
from pytest_kernelpro.targets.nvidia.sass_traits import read_sass

RECORDINGS = Path(__file__).parents[1] / "fixtures/recordings"
LISTINGS = pytest.mark.parametrize("name", ["bf16.sm_90", "vector.x86_64", "ordered.aarch64"])


def seeded(examples):
    return settings(derandomize=True, deadline=None, database=None, max_examples=examples)


@functools.cache
def lines_of(name):
    return gzip.decompress((RECORDINGS / f"{name}.txt.gz").read_bytes()).decode().splitlines()


def traits(name, lines, line_end="\n"):
    text, arch = line_end.join(lines), name.partition(".")[2]
    if arch.startswith("sm_"):
        return read_sass(text, "product", tiled=True).traits
    return read_cpu(objdump.parse(text), "normalise", arch).traits


@functools.cache
def true_traits(name):
    return traits(name, lines_of(name))


@LISTINGS
@seeded(20)
@given(st.data())
def test_warnings_blank_lines_and_line_ends_do_not_change_a_reading(name, data):
    lines = list(lines_of(name))
    noise = st.sampled_from(["", "\t", "warning: HGMMA and vaddps are deprecated;", "// größe", "\t..."])
    for at, line in data.draw(st.lists(st.tuples(st.integers(0, len(lines)), noise), max_size=30)):
        lines.insert(at, line)

    assert traits(name, lines, data.draw(st.sampled_from(["\n", "\r\n"]))) == true_traits(name)


@seeded(15)
@given(st.permutations(range(0, 256, 4)))
def test_the_choice_of_registers_does_not_change_a_reading(starts):
    numbers = [start + further for start in starts for further in range(4)]  # a wide operand takes its neighbours
    lines = [re.sub(r"\bR(\d+)\b", lambda m: f"R{numbers[int(m[1])]}", line) for line in lines_of("bf16.sm_90")]

    assert traits("bf16.sm_90", lines) == true_traits("bf16.sm_90")


@LISTINGS
@seeded(40)
@given(st.data())
def test_a_listing_with_any_part_replaced_gives_a_reading_or_a_reason(name, data):
    lines = lines_of(name)
    start, end = sorted(data.draw(st.integers(0, len(lines))) for _ in range(2))
    other = data.draw(st.lists(st.text(max_size=40) | st.sampled_from(lines), max_size=8))

    with contextlib.suppress(NotChecked):
        assert traits(name, [*lines[:start], *other, *lines[end:]]).keys() == true_traits(name).keys()


SOURCE = "".join(f"line {number}\n" for number in range(30))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("diffs")).joinpath("k.py").write_text(SOURCE)
    return folder


@seeded(300)
@given(st.data())
def test_a_damaged_diff_applies_or_is_refused(root, data):
    diff = make_diff(root, {"k.py": SOURCE.replace("line 4\n", "four\n").replace("line 25\n", "")})
    scraps = st.sampled_from(["9" * 5000, "x" * 300, "\0", "\\", "\n", '"', "\udc80", "../", "@@ -0,0 +1 @@\n"])
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(diff)))
        diff = diff[:at] + data.draw(scraps | st.text(max_size=3)) + diff[at + data.draw(st.integers(0, 12)) :]

    with contextlib.suppress(PatchError):
        assert list(apply_diff(root, diff)) == ["k.py"]


@seeded(100)
@given(st.sets(st.integers(0, 29), min_size=1), st.integers(0, 50), st.sampled_from(["\n", "\r\n"]), st.booleans())
def test_a_diff_fits_a_file_that_has_moved_down_or_was_saved_another_way(root, changed, moved, line_end, has_bom):
    def saved(text):
        return "\ufeff" * has_bom + ("# new\n" * moved + text).replace("\n", line_end)

    new = "".join(f"{'LINE' if number in changed else 'line'} {number}\n" for number in range(30))

    assert apply_diff(root, make_diff(root, {"k.py": new}), {"k.py": saved(SOURCE)}) == {"k.py": saved(new)}


METRICS = {"time_us": 3.0, "floor_us": 0.5}
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "<": operator.lt, ">=": operator.ge}
# Each is a text, and the value that it must have.
ATOMS = st.sampled_from(list(METRICS.items())) | st.integers(-9, 9).map(lambda number: (str(number), number))


def joined(left, sign, right):
    if sign == "min":
        return f"min({left[0]}, {right[0]})", min(left[1], right[1])
    return f"({left[0]} {sign}\n {right[0]})", OPERATORS[sign](left[1], right[1])


@seeded(150)
@given(
    st.recursive(ATOMS, lambda part: st.builds(joined, part, st.sampled_from([*OPERATORS, "min"]), part), max_leaves=10)
)
def test_a_trigger_has_its_arithmetic_value_and_none_without_its_metrics(case):
    text, value = case
    trigger = Expression(text, METRICS)

    assert trigger(METRICS) == value
    assert trigger.holds({}) is (None if "_us" in text else bool(value))


@seeded(200)
@given(st.text() | st.text("time_us floor()[]'\\.,+-*/<=>01e9\0"))
@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
def test_any_text_is_refused_as_a_trigger_or_has_a_truth_value(text):
    try:
        trigger = Expression(text, METRICS)
    except ValueError as refusal:
        assert str(refusal)
    else:
        assert trigger.holds(METRICS) in (True, False, None)
