import dataclasses
import shlex
from collections import Counter

import pytest
from markdown_it import MarkdownIt
from report_samples import AWKWARD, BLOCKED, WON, with_every_text, with_win

from pytest_kernelpro.report import claims, markdown

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def body_of(result):
    return markdown.pull_request_body(result, result.searches[0], "pytest --kernelpro")


def markup_in(text):
    tokens = [token for block in PARSER.parse(text) for token in (block, *(block.children or ()))]
    return Counter(token.type for token in tokens if token.type != "text")


def test_the_body_gives_the_whole_case():
    rival = dataclasses.replace(WON.searches[0].win.comparison, old_us=1500.0, speedup=1.55, low=1.5, high=1.6)
    body = body_of(with_win(WON, against_compile=rival))
    for fact in (
        "KP301 unfused-launches",
        "fuse its 9 operators",
        "| Original | 4.42 ms | 4.53× (99% interval 4.35 to 4.64) |",
        "| Original under torch.compile | 1.50 ms | 1.55× (99% interval 1.50 to 1.60) |",
        "| With the patch | 968.6 µs |",
        "AMD EPYC CPU",
        "4.23e-08 relative RMS",
        "against the original in fp64",
        "unaligned addresses",
        "24.0 MiB; the original's is 56.0 MiB",
        "the torch.compile patch",
        "pytest --kernelpro",
    ):
        assert fact in body


def test_a_missing_comparison_is_said_to_be_missing():
    assert "| Original under torch.compile | not measured |" in body_of(with_win(WON, proposer="tuner"))
    assert "| Original under torch.compile | – | this is the patch |" in body_of(WON)


@pytest.mark.parametrize("proposer", ["claude:some-model", "command", "agent"])
def test_a_models_patch_is_labelled(proposer):
    assert "| Author | model-written" in body_of(with_win(WON, proposer=proposer))


def test_outside_text_adds_no_markup_to_a_body():
    assert markup_in(body_of(with_every_text(WON, AWKWARD))) == markup_in(body_of(with_every_text(WON, "x")))


def test_outside_text_adds_no_markup_to_a_summary():
    awkward = [with_every_text(result, AWKWARD) for result in (WON, BLOCKED)]
    plain = [with_every_text(result, "x") for result in (WON, BLOCKED)]
    assert markup_in(markdown.run_summary(awkward, [])) == markup_in(markdown.run_summary(plain, []))


@pytest.mark.parametrize("text", ["1. one", "- a", "# a", "> a", "_a_ *b* ~~c~~", "a\\", "<b>&amp;", "![a](b)", "a_b"])
def test_escaped_text_reads_as_it_was_written(text):
    _, inline, _ = PARSER.parse(markdown.escape(text))
    assert [(child.type, child.content) for child in inline.children] == [("text", text)]


@pytest.mark.parametrize("trigger", ["@ann", "#12", "GH-12", "https://", "www.", "[skip ci]"])
def test_github_finds_nothing_to_act_on(trigger):
    assert trigger not in markdown.one_line(f"fixes {trigger}")


def test_a_long_summary_is_cut_between_blocks():
    text = markdown.run_summary([dataclasses.replace(BLOCKED, id=f"test_{n}") for n in range(2000)], [])
    assert len(text.encode()) < 65_536
    assert "2000 of 2000 tests blocked" in text
    assert PARSER.parse(text)[-2].content.startswith("*More was left out")


def test_a_test_name_is_one_word_of_the_check_command():
    assert shlex.split(claims.check_command(f"t.py::test[{AWKWARD}]", "a.patch"))[3:] == [f"t.py::test[{AWKWARD}]"]
