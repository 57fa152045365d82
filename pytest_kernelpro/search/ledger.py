"""Hard limits on tokens and money. A request reserves its worst case before it is sent."""

import math
import threading
from dataclasses import dataclass

from pytest_kernelpro.errors import ProposerError

# A reply that is cut off is worthless, so a request with less room than this is not sent.
LEAST_REPLY_TOKENS = 2000
_LOCK = threading.Lock()


@dataclass(eq=False)
class Ledger:
    """A kernel's ledger draws on the run's. Prices are dollars for a million input and output tokens."""

    name: str
    max_tokens: float = math.inf
    max_dollars: float = math.inf
    price: tuple[float, float] = (0.0, 0.0)
    parent: "Ledger | None" = None
    tokens: float = 0
    dollars: float = 0.0

    def _chain(self) -> list["Ledger"]:
        return [self, *(self.parent._chain() if self.parent else ())]

    def _cost(self, input_tokens: float, output_tokens: float) -> float:
        # All input is charged as a cache write, the dearest kind.
        return (1.25 * self.price[0] * input_tokens + self.price[1] * output_tokens) / 1e6

    def has_room(self, input_tokens: int, output_tokens: int) -> bool:
        with _LOCK:
            return all(
                ledger.tokens + input_tokens + output_tokens <= ledger.max_tokens
                and ledger.dollars + self._cost(input_tokens, output_tokens) <= ledger.max_dollars
                for ledger in self._chain()
            )

    def reserve(self, input_tokens: int, wanted_output: int) -> int:
        """How many output tokens the request may use."""
        with _LOCK:
            output = float(wanted_output)
            for ledger in self._chain():
                dollars_left = ledger.max_dollars - ledger.dollars - self._cost(input_tokens, 0)
                by_money = dollars_left / self.price[1] * 1e6 if self.price[1] else math.inf
                by_tokens = ledger.max_tokens - ledger.tokens - input_tokens
                output = min(output, by_money, by_tokens)
                if output < min(LEAST_REPLY_TOKENS, wanted_output):
                    raise ProposerError(
                        f"{ledger.name} limit on {'money' if by_money < by_tokens else 'tokens'} is reached"
                    )
            self._book(input_tokens, int(output))
            return int(output)

    def settle(self, reserved: tuple[int, int], used: tuple[int, int]) -> None:
        with _LOCK:
            self._book(used[0] - reserved[0], used[1] - reserved[1])

    def _book(self, input_tokens: int, output_tokens: int) -> None:
        for ledger in self._chain():
            ledger.tokens += input_tokens + output_tokens
            ledger.dollars += self._cost(input_tokens, output_tokens)
