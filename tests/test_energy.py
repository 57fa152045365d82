"""Energy as a second objective, on a simulated card. Only the test marked gpu reads a real counter."""

import contextlib
import dataclasses
import random
import re
import sys
import types
from pathlib import Path

import pytest
import torch
from noting_worker import noting_worker

from pytest_kernelpro.errors import NotChecked, WorkerDied
from pytest_kernelpro.measure.energy import PAIRS, Meter
from pytest_kernelpro.optimise import energy_choice
from pytest_kernelpro.optimise.optimiser import finalists
from pytest_kernelpro.publish.offer import offers_in
from pytest_kernelpro.report import markdown, terminal
from pytest_kernelpro.report.files import read_results, write_report
from pytest_kernelpro.search.journal import Journal
from pytest_kernelpro.search.tree import Evaluation, Proposal, Tree
from pytest_kernelpro.settings import Settings
from pytest_kernelpro.verify.race import Times
from pytest_kernelpro.verify.runner import Request


class Card:
    """Idles at 70 W, and shows its total ten times a second."""

    def __init__(self, noise=0.0):
        self.seconds = self.total = self.shown = 0.0
        self.noise, self.random, self.order = noise, random.Random(0), []
        self.meter = Meter(lambda: self.shown, lambda: self.seconds, self.spend)

    def spend(self, seconds, millijoules=0.0):
        tick = int(self.seconds * 10)
        self.seconds, self.total = self.seconds + seconds, self.total + 70e3 * seconds + millijoules
        self.shown = self.total if int(self.seconds * 10) != tick else self.shown

    def compare(self, old_mj, new_mj, new_call_s=1e-4):
        return self.meter.compare(lambda: self.loop(old_mj, 1e-4), lambda: self.loop(new_mj, new_call_s))

    @contextlib.contextmanager
    def loop(self, millijoules, call_s):
        self.order.append(millijoules)
        millijoules *= self.random.gauss(1, self.noise)
        yield lambda: self.spend(100 * call_s, 100 * millijoules) or 100


def test_idle_power_is_subtracted_and_the_order_turns_round():
    card = Card(noise=0.005)
    energy = card.compare(40, 34)
    assert energy.verdict == "less" and energy.saving.low < 0.15 < energy.saving.high < 0.18
    assert (energy.old_mj.mean, energy.new_mj.mean, energy.idle_watts) == pytest.approx((40, 34, 70), rel=0.01)
    assert card.order == [40, 34, 34, 40] * (PAIRS // 2)
    assert not energy_choice.doubt_about_saving(energy, 0.03)


@pytest.mark.parametrize(
    ("noise", "new_mj", "new_call_s", "verdict", "doubt"),
    [
        (0.05, 38, 1e-4, "inconclusive", "whole interval above zero"),
        (0.005, 44, 1e-4, "more", "whole interval above zero"),
        (0.0005, 39.6, 1e-4, "less", "a saving of 3%"),
        (0.005, 10, 2e-5, "less", "skipping work"),
        (0.005, 30, 1.1e-4, "less", "only 0.91×"),
    ],
)
def test_what_is_no_win_by_energy(noise, new_mj, new_call_s, verdict, doubt):
    energy = Card(noise).compare(40, new_mj, new_call_s)
    assert energy.verdict == verdict and doubt in energy_choice.doubt_about_saving(energy, 0.03)


def test_a_counter_that_tells_nothing_is_refused():
    card = Card()
    with pytest.raises(NotChecked, match="stood still"):
        dataclasses.replace(card.meter, read_millijoules=lambda: 1).idle_watts(1)
    with pytest.raises(NotChecked, match="no more than its idle 70 W"):
        card.compare(40, -1)


def test_a_missing_counter_names_its_cause(monkeypatch):
    class Unsupported(Exception):
        pass

    def read(card):
        raise Unsupported(f"Not Supported on {card}")

    with pytest.raises(NotChecked, match="runs on the CPU"):
        Meter.of(torch.device("cpu"))
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(NotChecked, match="nvidia-ml-py is not installed"):
        Meter.of(torch.device("cuda"))
    nvml = types.SimpleNamespace(NVMLError=Unsupported, nvmlInit=lambda: None, nvmlDeviceGetHandleByUUID=str)
    nvml.nvmlDeviceGetTotalEnergyConsumption = read
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: types.SimpleNamespace(uuid="12-ab"))
    with pytest.raises(NotChecked, match="Not Supported on GPU-12-ab"):
        Meter.of(torch.device("cuda"))


@pytest.mark.parametrize(
    ("device_us", "wall_us", "doubt"),
    [
        ([100.5] * 20, 110, ""),
        ([102] * 20, 110, "does not prove"),
        ([90, 112] * 10, 110, "does not prove"),
        ([100] * 20, 150, "with the host's time"),
    ],
)
def test_a_tie_must_be_proven(device_us, wall_us, doubt):
    samples = {"old": {"device": [100] * 20, "wall": [110] * 8}, "new": {"device": device_us, "wall": [wall_us] * 8}}
    found = energy_choice.doubt_about_tie(Times(True, samples), "old", "new")
    assert doubt in found and bool(found) == bool(doubt)


@pytest.fixture
def choose(monkeypatch):
    """From each candidate's screened speed-up and proxy: the finalists in order, those counted, and the notes."""

    def choose(candidates, *, slower=(), counters=True, journal_at=None):
        tree, counted, notes = Tree(Evaluation("not-faster", "", 1.0)), [], []
        for number, (speedup, _) in enumerate(candidates, 1):
            outcome = "faster" if speedup > 1.03 else "not-faster"
            tree.add(tree.root, Proposal("agent", "", str(number)), Evaluation(outcome, "", speedup))

        def proxy(harness, files):
            counted.append(int(files or 0))
            return candidates[int(files) - 1][1] if files else 100

        monkeypatch.setattr(energy_choice, "proxy_pj", proxy)
        monkeypatch.setattr(energy_choice, "patched_files", lambda harness, diff, sources: diff)
        monkeypatch.setattr(energy_choice.ncu, "check_installed", lambda: None)
        monkeypatch.setattr(Meter, "of", lambda device: None)
        monkeypatch.setattr(energy_choice.EnergyChoice, "keeps_pace", lambda self, node, rival: node.id not in slower)
        space = types.SimpleNamespace
        record, watch = space(device=None, profile=None, name="f"), space(environment=space(say=str))
        chooser = energy_choice.EnergyChoice(
            space(record=record, watch=watch, settings=Settings(counters=counters)), (), tree, notes
        )
        with Journal(journal_at, tree) if journal_at else contextlib.nullcontext() as journal:
            if journal:
                chooser.remember_in(journal)
            order = [(node.id, may_tie) for node, may_tie in finalists(tree, chooser)]
        return order, counted, notes

    return choose


def test_only_a_tie_is_settled_by_the_proxy(choose):
    field = [(2.0, 90), (1.99, 70), (1.5, 10), (1.0, 50), (0.9, 5), (1.01, 120)]
    order, counted, _ = choose(field)
    assert order[:2] == [(2, False), (1, False)] and order[-2:] == [(3, False), (4, True)]
    assert sorted(counted) == [0, 1, 2, 4, 6]
    assert choose(field, slower=[2])[0][0] == (1, False)
    order, counted, notes = choose(field, counters=False)
    assert (order, counted) == ([(1, False), (2, False), (3, False)], []) and "counters is false" in notes[0]


def test_the_journal_spares_a_second_count(choose, tmp_path):
    runs = [choose([(1.0, 50)], journal_at=tmp_path / "journal.jsonl")[:2] for _ in range(2)]
    assert runs == [([(1, True)], [0, 1]), ([(1, True)], [])]


def test_a_win_by_energy_is_never_called_a_speed_up(tmp_path):
    won = read_results(Path(__file__).parent / "report/recorded_results.json")[0][0]
    search, energy = won.searches[0], dataclasses.replace(Card().compare(40, 34), predicted_saving=0.083)
    tie = dataclasses.replace(search.win.comparison, verdict="same", speedup=1.0, low=0.99, high=1.01)
    win = dataclasses.replace(search.win, objective="energy", energy=energy, comparison=tie)
    result = dataclasses.replace(won, searches=(dataclasses.replace(search, win=win, summary=""),))
    write_report(tmp_path, [result], [])
    (stored,), _ = read_results(tmp_path)
    assert stored.searches[0].win.energy == energy
    (offer,) = offers_in([stored])
    assert offer.title == f"Cut the energy of {search.kernel} by 15.0%"
    detailed = [offer.body, (tmp_path / "index.html").read_text()]
    detailed.append("\n".join(terminal.summary([stored], tmp_path, verbose=True)))
    for text in (*detailed, offer.commit_message, markdown.run_summary([stored], [])):
        assert "15.0% less energy" in text and not re.search("speeds?[ -]up", text, re.IGNORECASE)
    assert all("mJ a call" in text and "predicted 8.3% less" in text for text in detailed)


def test_a_worker_loops_on_the_judges_inputs(project, tmp_path):
    with noting_worker(project, tmp_path / "calls") as worker:
        with worker.looping({"args[0]": torch.full((2,), 7.0)}, 3) as batch:
            assert batch() + batch() == 6
        assert (tmp_path / "calls").read_text() == "7" * 6
        (output,) = worker.run({"args[0]": torch.ones(2)}, Request()).outputs.values()
        assert output.tolist() == [2, 2]
        with pytest.raises(WorkerDied, match="in a loop"), worker.looping({"args[0]": torch.ones(0)}, 1) as batch:
            batch()


SIMULATED_CARD = """
    import os, time

    from pytest_kernelpro.measure import energy
    from pytest_kernelpro.optimise import energy_choice
    from pytest_kernelpro.verify.times import Times

    real_doubt = Times.doubt  # a tie's chance saving is now and then refuted, and here it always is
    Times.doubt = lambda *args: real_doubt(*args) or (args[0].compare(*args[1:3]).verdict == "same" and "refuted")
    energy.WINDOW_S = 0.1
    energy_choice.TIE = 0.4  # for screening and short windows on a busy CPU; the timer's own verdict stays as strict
    energy.Meter.of = lambda device: energy.Meter(lambda: os.path.getsize("../millijoules") + 1e3 * time.monotonic())
    energy_choice.ncu.check_installed = lambda: None
    energy_choice.proxy_pj = lambda harness, files: 90 if files else 100
"""
SPENDER = """\
import time


def double(x):
    with open({counter!r}, "a") as counter:
        counter.write("." * {millijoules})
    time.sleep(0.003)
    return x * 2
"""


def test_a_search_ends_with_a_patch_that_only_saves_energy(project, tmp_path):
    (counter := tmp_path / "millijoules").touch()
    old, new = (SPENDER.format(counter=str(counter), millijoules=each) for each in (400, 200))
    project.write("kernel.py", old).write("../reply", f"CHOSEN: spend less\nFILE: kernel.py\n```python\n{new}```\n")
    project.write("card.py", SIMULATED_CARD).write(
        "test_kernel.py",
        """
        import pytest, torch
        from kernel import double

        @pytest.mark.kernelpro(optimize=True, energy=True, proposers="command", max_candidates=1)
        def test_double(kernelpro):
            assert kernelpro(double, torch.ones(512)).sum() == 1024
        """,
    )
    project.configure("command = 'cat ../reply'\nisolation = 'process'")

    outcome = project.run("-p", "card", "--kernelpro")

    win = outcome.test["searches"][0]["win"]
    assert win and win["objective"] == "energy" and project.patches, outcome.output
    assert win["energy"]["saving"]["mean"] == pytest.approx(0.5, abs=0.05)
    assert win["energy"]["predicted_saving"] == pytest.approx(0.1) and "with no loss of speed" in outcome.output


@pytest.mark.gpu
def test_a_given_swish_is_measured(project):
    outcome = project.copy("energy").run("--kernelpro-candidate=swish.diff", "-k", "swish")
    assert "mJ a call" in outcome.output and "the proxy predicted" in outcome.output, outcome.output
