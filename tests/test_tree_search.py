"""The tree's rules, on synthetic search spaces."""

import math
import random
import threading

import pytest

from pytest_kernelpro.errors import EvaluatorLost, NotChecked, ProposerError, UnusableReply
from pytest_kernelpro.search.journal import Journal
from pytest_kernelpro.search.ledger import Ledger
from pytest_kernelpro.search.loop import Budget, SearchLoop
from pytest_kernelpro.search.tree import Evaluation, Proposal, Tree


def working(speedup, fingerprint=""):
    return Evaluation("faster" if speedup > 1.03 else "not-faster", "", speedup, fingerprint=fingerprint)


class Paths:
    """Names each candidate by its path from the root, such as "0.2.1"."""

    name, concurrency = "paths", 0

    def offers(self, node):
        return True

    def begin(self, node, tree):
        path = f"{node.proposal.diff}.{len(node.children) + node.pending}".lstrip(".")
        return lambda: Proposal(self.name, path, path)


def search(space, candidates=20, *, greedy=False, proposers=None, tree=None, **options):
    tree = tree or Tree(working(1.0), greedy=greedy)
    budget = Budget(options.pop("seconds", 60), candidates, **options.pop("budget", {}))
    loop = SearchLoop(
        tree,
        proposers or [Paths()],
        lambda proposal, _: space(list(map(int, proposal.diff.split(".")))),
        budget,
        **options,
    )
    loop.stopped = loop.run()
    return loop


def depth(node):
    return len(list(node.lineage())) - 1


def test_rewards_keep_every_correct_kernel_above_every_wrong_one():
    rewards = [working(speedup).reward for speedup in (1e-9, 0.01, 0.135, 0.3, 0.4, 1, 4)]
    assert rewards == sorted(set(rewards)) and rewards[-1] == math.log(4)
    assert rewards[0] > Evaluation("wrong", "").reward == -2
    assert {Evaluation(outcome, "").reward for outcome in ("crashed", "timeout", "invalid")} == {-3}


@pytest.mark.parametrize("seed", range(5))
def test_width_grows_with_the_root_of_the_visits_and_is_larger_for_working_nodes(seed):
    draw = random.Random(seed)
    tree = search(lambda _: working(draw.uniform(0.8, 1.0)), 200).tree

    assert len(tree.root.children) == math.floor(2 * math.sqrt(200))
    assert all(len(node.children) <= 3 * math.sqrt(node.visits) for node in tree.nodes)
    assert any(len(node.children) > 2 * math.sqrt(node.visits) for node in tree.nodes[1:])


def test_selection_favours_the_better_branch_and_still_visits_the_worse():
    tree = search(lambda path: working(3.0 if path[0] == 1 else 0.9), 300).tree
    worse, better = tree.root.children[:2]

    assert better.visits > 100 and 1 < worse.visits < 20


def test_a_broken_node_gets_three_repairs_and_the_root_starts_afresh():
    tree = search(lambda path: working(2.0) if path == [11] else Evaluation("crashed", ""), 60).tree
    first = tree.root.children[0]

    assert first.is_dead and len(list(first.broken_family())) == 4
    assert tree.ranking()[0].proposal.diff == "11"


def test_a_finalist_that_the_verifier_rejects_is_repaired_first():
    tree = Tree(working(1.0))
    tree.add(tree.root, Proposal("p", "", "wrong at once"), Evaluation("wrong", ""))
    finalist = tree.add(tree.root, Proposal("p", "", "fast"), working(2.0))
    finalist.evaluation = Evaluation("wrong", "on a hidden size")

    assert tree.select(lambda node: True) is finalist
    finalist.pending += 1
    assert tree.select(lambda node: True) is tree.root


def test_twenty_candidates_go_deep_while_each_step_gains():
    tree = search(lambda path: working(1.2 ** len(path) if not any(path) else 1.0)).tree

    assert depth(tree.ranking()[0]) >= 15


@pytest.mark.parametrize("seed", range(10))
def test_the_tree_escapes_a_trap_that_greedy_search_stays_in(seed):
    def space(path):
        noise = random.Random(f"{seed}{path}").uniform(0.995, 1.005)
        # The first idea gains at once and leads nowhere. The others start slower, and pay when refined.
        return working(noise * (1.3 if path[0] == 0 else 0.9 * 1.5 ** (min(len(path), 4) - 1)))

    assert search(space, greedy=True).tree.ranking()[0].speedup < 1.35
    assert search(space).tree.ranking()[0].speedup > 2.9


def test_a_duplicate_is_neither_grown_nor_ranked():
    tree = search(lambda _: working(2.0, "one binary"), 12).tree

    assert [node.id for node in tree.ranking()] == [1]
    assert not any(node.children for node in tree.nodes if node.is_duplicate)


def test_it_stops_near_the_roofline_on_time_and_when_it_stalls():
    assert len(search(lambda path: working(2.0 ** len(path)), budget={"good_enough": 8}).tree.nodes) == 4
    assert search(lambda _: working(2.0), budget={"patience": 4}).stopped == "nothing gained lately"
    clock = [0.0]

    def slow(_):
        clock[0] += 7
        return working(1.0)

    loop = search(slow, seconds=20, now=lambda: clock[0])
    assert (loop.stopped, len(loop.tree.nodes)) == ("its time was spent", 4)


def test_a_model_is_asked_first_and_side_by_side_and_its_failure_stops_no_other():
    together = threading.Barrier(3, timeout=10)

    class Failing(Paths):
        name, concurrency = "model", 2

        def begin(self, node, tree):
            def fail():
                together.wait()
                raise ProposerError("the key was rejected")

            return fail

    def space(path):
        if path == [2]:  # the first quick candidate is being evaluated while both requests are under way
            together.wait()
        return working(1.0)

    loop = search(space, 400, proposers=[Failing(), Paths()])

    assert len(loop.tree.nodes) == 401 and set(loop.notes) == {"model: the key was rejected"}


def test_a_model_is_dropped_after_three_unusable_replies():
    class Babbling(Paths):
        concurrency = 1

        def begin(self, node, tree):
            def babble():
                raise UnusableReply("no code")

            return babble

    assert search(None, proposers=[Babbling()]).notes == ["paths: no code"] * 3


def test_a_journal_resumes_after_a_torn_write(tmp_path):
    def space(path):
        return working(random.Random(str(path)).uniform(0.5, 2))

    path, tree = tmp_path / "journal.jsonl", Tree(working(1.0))
    with Journal(path, tree) as journal:
        search(space, 8, tree=tree, on_node=journal.add)
        with pytest.raises(NotChecked, match="another run"), Journal(path, Tree(working(1.0))):
            pass
    path.write_bytes(path.read_bytes()[:-9])

    resumed = Tree(working(1.0))
    with Journal(path, resumed) as journal:
        assert len(resumed.nodes) == 8
        search(space, 20, tree=resumed, on_node=journal.add)

    assert [node.proposal for node in resumed.nodes] == [node.proposal for node in search(space).tree.nodes]


@pytest.mark.parametrize(("text", "message"), [('{"format": 2}\n', "newer"), ('{"format": 1}\n[\n', ":2 is damaged")])
def test_an_unreadable_journal_is_left_alone(tmp_path, text, message):
    (path := tmp_path / "journal.jsonl").write_text(text)
    with pytest.raises(NotChecked, match=message), Journal(path, Tree(working(1.0))):
        pass
    assert path.read_text() == text


def test_requests_in_flight_cannot_pass_a_limit_together():
    run = Ledger("the run's", max_tokens=50_000)
    first, second = Ledger("the kernel's", parent=run), Ledger("the kernel's", parent=run)

    assert (first.reserve(5000, 32_000), second.reserve(5000, 32_000)) == (32_000, 8000)
    with pytest.raises(ProposerError, match="the run's limit on tokens"):
        second.reserve(100, 32_000)
    first.settle((5000, 32_000), (1000, 1000))
    assert run.tokens == 15_000


def test_money_limits_the_reply():
    ledger = Ledger("the kernel's", max_dollars=0.5, price=(4.0, 40.0))

    assert ledger.reserve(20_000, 32_000) == pytest.approx(10_000, abs=1)
    with pytest.raises(ProposerError, match="limit on money"):
        ledger.reserve(100, 32_000)


class Once:
    """Like the built-in proposers, it knows what it has offered only from the tree."""

    name, concurrency = "once", 0

    def offers(self, node):
        return node.parent is None and len(node.children) < 9

    def begin(self, node, tree):
        number = min(set(range(9)) - {int(child.proposal.diff) for child in node.children})
        return lambda: Proposal(self.name, "", str(number))


class ThreeAtOnce:
    def __init__(self, lost_from=math.inf):
        self.together, self.lost_from, self.judged = threading.Barrier(3, timeout=30), lost_from, []

    def width(self):
        return 3

    def __call__(self, proposal, seconds_left):
        if int(proposal.diff) >= self.lost_from:
            raise EvaluatorLost
        self.together.wait()
        self.judged.append(int(proposal.diff))
        return working(1.0)


def test_a_pool_judges_different_candidates_side_by_side_and_none_beyond_the_limit():
    loop = search(None, 6, proposers=[Once()], pool=(pool := ThreeAtOnce()))

    assert sorted(pool.judged) == list(range(6)) and not loop.notes
    assert loop.tree.root.children == loop.tree.nodes[1:] and "limit of 6" in loop.stopped


def test_when_a_pool_is_lost_its_candidates_are_judged_here():
    loop = search(lambda _: working(0.5), proposers=[Once()], pool=ThreeAtOnce(lost_from=3))

    speedups = {int(node.proposal.diff): node.speedup for node in loop.tree.nodes[1:]}
    assert speedups == {number: 1.0 if number < 3 else 0.5 for number in range(9)} and "went on here" in loop.notes[0]
