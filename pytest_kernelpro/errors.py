"""The plugin's exceptions."""


class KernelProError(Exception):
    """Base of every error that the plugin raises on purpose."""


class ConfigError(KernelProError):
    """A setting, marker, rule or baseline that the user must correct. pytest exits with 4."""


class NotChecked(KernelProError):
    """Something could not be inspected. The message is the reason; it never counts as a pass."""


class ToolFailed(NotChecked):
    """An external program exited with an error. The message has only the end of what it `said`."""

    said = ""


class PatchError(KernelProError):
    """A diff that cannot be read or applied."""


class ProposerError(KernelProError):
    """A proposer cannot go on. The others do."""


class UnusableReply(ProposerError):
    """One reply was of no use. The next may be."""

    # Whether the fault was the service's rather than the model's.
    may_pass = False


class EvaluatorLost(KernelProError):
    """The machines that were to judge a candidate are gone, which says nothing about the candidate."""


class WorkerError(KernelProError):
    """A worker could not do what it was asked."""

    def __init__(self, *args: object, details: str = "") -> None:
        super().__init__(*args)
        # Several lines for the code's author: the traceback, and a compiler's output.
        self.details = details


class KernelRaised(WorkerError):
    """The code under test raised, and the worker is still usable."""


class WorkerDied(WorkerError):
    """The worker's process ended, or its CUDA context is lost."""


class WorkerTimeout(WorkerError):
    """The worker did not answer in time, and was killed."""


class OutOfTime(WorkerTimeout):
    """The search's budget ended first, which says nothing about the candidate."""


class NotFaster(KernelProError):
    def __init__(self, reason: str, speedup: float) -> None:
        super().__init__(reason)
        self.speedup = speedup


class Wrong(KernelProError):
    """A candidate gave a wrong result or had a side effect."""


def details_of(error: BaseException | None) -> str:
    """Errors are raised anew to name the input or the test, so the details may be an earlier one's."""
    while isinstance(error, WorkerError) and not error.details:
        error = error.__context__
    return error.details if isinstance(error, WorkerError) else ""


def tells_of_full_memory(message: str) -> bool:
    """By its words, since an error in a worker arrives as text."""
    return any(words in message for words in ("out of memory", "OUT_OF_MEMORY", "_ALLOC_FAILED", "not fit in memory"))


class NeedsGpu(AssertionError, RuntimeError):
    """PyTorch raises one or the other of these, by how it was built."""


class NeedsTimings(BaseException):
    """No Exception, which a tuner would take for a slow configuration and go on to store a winner."""
