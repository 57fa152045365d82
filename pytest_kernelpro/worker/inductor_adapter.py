"""The one file that touches Inductor's private state. tests/test_warm_parent.py holds it to what is assumed here."""

import os
import sys
from pathlib import Path


def move_precompiled_headers() -> None:
    """Inductor fixes their folder on import. In a fork that is the warm parent's, which a sandbox cannot write."""
    module, cache = sys.modules.get("torch._inductor.codecache"), os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if module and cache:
        folder = Path(cache, "precompiled_headers")
        vars(module).update(_HEADER_DIR=str(folder), _HEADER_LOCK_DIR=str(folder / "locks"))
