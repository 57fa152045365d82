"""From ncu's counts for one launch to the metrics that rules use, and to the source lines behind them."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from pytest_kernelpro.machine_code.listing import Instruction
from pytest_kernelpro.measure.ncu_output import INSTRUCTION_COLUMNS, CountedLaunch, Executed
from pytest_kernelpro.model import Evidence, Location, Value


def columns_for(metrics: Collection[str]) -> list[str]:
    return list(INSTRUCTION_COLUMNS)


def counter_metrics(launch: CountedLaunch) -> dict[str, Value]:
    return dict(launch.values)


def hot_lines(launch: CountedLaunch, listings: Sequence[Sequence[Instruction]]) -> dict[str, Evidence]:
    return {}
