"""An evaluator that hands each candidate to a free device of a Ray cluster."""

import itertools
import logging
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pytest_kernelpro.cluster import node
from pytest_kernelpro.cluster.shipment import Shipment
from pytest_kernelpro.cluster.triton_cache import Compiled
from pytest_kernelpro.errors import EvaluatorLost, KernelProError, NotChecked
from pytest_kernelpro.search.tree import Evaluation, Proposal
from pytest_kernelpro.wording import counted, exception_line

_log = logging.getLogger(__name__)
_CONNECT_S, _CLOSE_S = 10.0, 5.0
# A candidate that was on this many screeners when they were lost is taken for the cause.
_ATTEMPTS = 2


@contextmanager
def connected(address: str) -> Iterator[None]:
    if ray.is_initialized():  # the project's tests use Ray themselves, and a process has one connection
        yield
        return
    try:
        if address != "auto":  # Ray would keep trying for many minutes
            place = urlsplit(address if "://" in address else f"//{address}")
            socket.create_connection((place.hostname, place.port or 0), _CONNECT_S).close()
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray raises many kinds
        _log.debug("reaching the cluster failed", exc_info=True)
        raise NotChecked(f"the Ray cluster at {address} cannot be reached: {exception_line(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()


@dataclass(eq=False)
class _Slot:
    actor: Any
    node_name: str
    state: Literal["starting", "free", "busy", "lost"] = "starting"
    screened: int = 0


def _only_on(place: dict[str, Any]) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(place["NodeID"], soft=False)


class Cluster:
    """Call it from up to `width()` threads at once. It raises EvaluatorLost when no screener is left."""

    def __init__(self, shipment: Shipment) -> None:
        self._shipment, self._sent = shipment, ray.put(shipment)
        self._changed = threading.Condition()
        self._problems: list[str] = []
        self._compiled_ahead, self._is_closed = 0, False
        places = [place for place in ray.nodes() if place["Alive"]]
        without_gpu = [place for place in places if place["Resources"].get("CPU") and not place["Resources"].get("GPU")]
        self._compilers = without_gpu if shipment.compile_for else []
        self._turns = itertools.count()
        self._screeners = [screener for place in places for screener in self._screeners_on(place)]
        for screener in self._screeners:
            answer = screener.actor.start.remote(self._sent)
            threading.Thread(target=self._start, args=(screener, answer), daemon=True).start()

    def _screeners_on(self, place: dict[str, Any]) -> Iterator[_Slot]:
        """One for each GPU. A CPU is one device however many cores it has."""
        gpus, cpus = (int(place["Resources"].get(kind, 0)) for kind in ("GPU", "CPU"))
        on_gpu = self._shipment.on_gpu
        needs = {"num_gpus": 1, "num_cpus": 0} if on_gpu else {"num_cpus": min(cpus, self._shipment.threads)}
        # The second thread is for `close`, which must not wait for a candidate.
        actor = ray.remote(node.RemoteScreener).options(scheduling_strategy=_only_on(place), max_concurrency=2, **needs)
        for _ in range(gpus if on_gpu else min(cpus, 1)):
            yield _Slot(actor.remote(), f"{place['NodeManagerHostname']} ({place['NodeID'][:6]})")

    def _start(self, screener: _Slot, answer: Any) -> None:
        try:
            self._result(answer, None)
            self._set(screener, "free")
        except Exception as error:  # on a thread, where nothing else would report it
            _log.debug("a screener did not start", exc_info=True)
            self._lose(screener, "is not used", error)

    def _set(self, screener: _Slot, state: Literal["free", "lost"]) -> None:
        with self._changed:
            screener.state = state
            self._changed.notify_all()

    def _lose(self, screener: _Slot, what: str, error: Exception) -> None:
        cause = error.cause if isinstance(error, RayTaskError) else error
        with self._changed:
            if not self._is_closed:
                why = str(cause) if isinstance(cause, KernelProError) else exception_line(cause)
                self._problems.append(f"Ray: {screener.node_name} {what}: {why}")
                screener.actor.close.remote()
                screener.actor = None  # which frees its device
            self._set(screener, "lost")

    def _count(self, *states: str) -> int:
        return sum(screener.state in states for screener in self._screeners)

    def _wait_for_a_screener(self, timeout_s: float) -> _Slot | None:
        with self._changed:
            self._changed.wait_for(lambda: self._count("free") or not self._count("starting", "busy"), timeout_s)
            return next((screener for screener in self._screeners if screener.state == "free"), None)

    def wait_until_ready(self) -> bool:
        """Whether any screener has started. The others join when they can."""
        if self._wait_for_a_screener(2 * node.START_S + self._shipment.timeout_s):
            return True
        if self._count("starting"):
            self._problems.append("Ray: no device came free in time")
        elif not self._screeners:
            self._problems.append(f"Ray: the cluster has no {'GPU' if self._shipment.on_gpu else 'CPU'}")
        return False

    def width(self) -> int:
        """More than one candidate for each screener only if some can be compiled meanwhile."""
        screeners = self._count("free", "busy")
        cores = sum(int(place["Resources"]["CPU"]) for place in self._compilers)
        return max(screeners + min(cores, 3 * screeners), 1)

    def __call__(self, proposal: Proposal, seconds_left: float) -> Evaluation:
        deadline = time.monotonic() + seconds_left
        compiled = self._compile(proposal, seconds_left / 2)
        for _ in range(_ATTEMPTS):
            with self._changed:
                screener = self._wait_for_a_screener(deadline - time.monotonic())
                if screener is None or self._is_closed:
                    raise EvaluatorLost
                screener.state, left = "busy", deadline - time.monotonic()
                answer = screener.actor.screen.remote(proposal, left, compiled)
            try:
                evaluation: Evaluation = self._result(answer, left + 2 * node.GRACE_S)
            except (RayError, TimeoutError) as error:
                self._lose(screener, "was lost", error)
                continue
            screener.screened += 1
            self._set(screener, "free")
            return evaluation
        if not self._count("starting", "free", "busy"):  # the cause may as well be the cluster's
            raise EvaluatorLost
        return Evaluation("crashed", f"{_ATTEMPTS} screeners in turn were lost while they ran it")

    def _compile(self, proposal: Proposal, timeout_s: float) -> Compiled:
        """Only ever a saving: what fails here is compiled, and judged, where there is a GPU."""
        with self._changed:
            if not self._compilers or self._is_closed:
                return {}
            place = self._compilers[next(self._turns) % len(self._compilers)]
            task = ray.remote(node.compile_ahead).options(
                num_cpus=1, max_retries=0, scheduling_strategy=_only_on(place)
            )
            answer = task.remote(self._sent, proposal.diff)
        try:
            compiled: Compiled = self._result(answer, min(timeout_s, node.START_S + self._shipment.timeout_s))
        except (RayError, TimeoutError) as error:
            with self._changed:
                if not self._is_closed:
                    ray.cancel(answer)
                if not isinstance(error, RayTaskError) and place in self._compilers:
                    self._compilers.remove(place)
            return {}
        self._compiled_ahead += bool(compiled)
        return compiled

    def _result(self, answer: Any, timeout_s: float | None) -> Any:
        """Not ray.get, which with the connection closed meanwhile would start a cluster of its own."""
        with self._changed:
            if self._is_closed:
                raise EvaluatorLost
            future = answer.future()
        return future.result(timeout_s)

    def close(self) -> list[str]:
        """Notes on what the cluster did."""
        with self._changed:
            self._is_closed = True
            actors = [screener.actor for screener in self._screeners if screener.actor is not None]
        if actors:
            ray.wait([actor.close.remote() for actor in actors], num_returns=len(actors), timeout=_CLOSE_S)
        for actor in actors:
            ray.kill(actor)
        counts = [screener.screened for screener in self._screeners if screener.screened]
        done = f"Ray: {counted(sum(counts), 'candidate')} screened on {counted(len(counts), 'device')}"
        return [
            done + (f", {self._compiled_ahead} compiled on CPU nodes" if self._compiled_ahead else ""),
            *self._problems,
        ]
