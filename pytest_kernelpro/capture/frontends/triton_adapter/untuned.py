"""Checks on other sizes and types do not tune the original's kernels, which would take minutes for each."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pytest_kernelpro.capture.frontends.triton_adapter.shared import jit_function, state

_MARK = "original.mark"


@contextmanager
def untuned(*, is_original: bool) -> Iterator[None]:
    """In a patch's worker only its fallback is spared: an autotuner of the original's that has picked nothing yet."""

    def is_spared(tuner: Any) -> bool:
        return (is_original or not tuner.cache) and _is_the_originals(tuner, marks=is_original)

    outer, state.is_untuned = state.is_untuned, is_spared
    try:
        yield
    finally:
        state.is_untuned = outer


def _is_the_originals(tuner: Any, *, marks: bool) -> bool:
    """The mark lies in Triton's cache, since every worker reads the original's."""
    from triton.runtime.cache import get_cache_manager

    # Not Triton's own key, which changes when a patch adds a line above the kernel.
    code = repr((jit_function(tuner).src, list(map(str, tuner.configs))))
    cache = get_cache_manager(hashlib.sha256(code.encode()).hexdigest())
    if marks and not cache.has_file(_MARK):
        cache.put(b"", _MARK)
    return bool(cache.has_file(_MARK))
