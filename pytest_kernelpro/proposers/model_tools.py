"""Tools that a model may call while it writes: the CUTLASS headers, and a check of a shared-memory layout."""

import functools
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

_MOST_MATCHES, _MOST_LINES = 40, 200
_BANKS, _BANK_BYTES = 32, 4


def _schema(name: str, description: str, required: int, **parameters: tuple[str, str]) -> dict[str, Any]:
    properties = {key: {"type": kind, "description": text} for key, (kind, text) in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)[:required]}
    return {"name": name, "description": description, "input_schema": schema}


_HEADER_TOOLS = [
    _schema(
        "search_headers",
        "Find lines of the CUTLASS and CuTe headers.",
        1,
        text=("string", "exact text"),
        under=("string", "folder, such as cute/arch"),
    ),
    _schema(
        "read_header",
        f"Read {_MOST_LINES} lines of a header.",
        1,
        path=("string", "as search_headers gives it"),
        line=("integer", "first line"),
    ),
]
_LAYOUT_TOOL = _schema(
    "check_shared_layout",
    "Size and bank conflicts of a row-major tile in shared memory, when a warp reads along a row or down a column.",
    3,
    rows=("integer", "rows"),
    columns=("integer", "columns"),
    element_bytes=("integer", "size of an element"),
    padding=("integer", "extra elements at the end of each row"),
    access_bytes=("integer", "bytes that each thread reads at once: 4, 8 or 16"),
    stages=("integer", "copies of the tile"),
    swizzle=("array", "CuTe's Swizzle<B, M, S> on the offset in elements, as [B, M, S]"),
)


@functools.cache
def header_folder() -> Path | None:
    folders = (Path(entry, "cutlass_library/source/include") for entry in sys.path if entry)
    return next((folder.resolve() for folder in folders if folder.is_dir()), None)


def schemas() -> list[dict[str, Any]]:
    return [*(_HEADER_TOOLS if header_folder() else ()), _LAYOUT_TOOL]


def call(name: str, arguments: Any, shared_bytes: int) -> str:
    """Raises ValueError with a message for the model."""
    tools: dict[str, Any] = {
        "search_headers": search_headers,
        "read_header": read_header,
        "check_shared_layout": functools.partial(check_shared_layout, limit_bytes=shared_bytes),
    }
    if name not in tools:
        raise ValueError(f"there is no tool {name}")
    try:
        return str(tools[name](**arguments))
    except (TypeError, OSError) as error:
        raise ValueError(str(error)) from None


def _inside(path: str) -> tuple[Path, Path]:
    folder = header_folder()
    if folder is None:
        raise ValueError("the headers are not installed")
    if not (full := (folder / path).resolve()).is_relative_to(folder) or not full.exists():
        raise ValueError(f"{path} is not among the headers")
    return folder, full


def search_headers(text: str, under: str = "") -> str:
    folder, start = _inside(under)
    matches: list[str] = []
    for path in sorted(start.rglob("*.h*")) if start.is_dir() else [start]:
        if text in (content := path.read_text(errors="replace")):
            lines = enumerate(content.splitlines(), 1)
            matches += [
                f"{path.relative_to(folder)}:{number}: {line.strip()[:160]}" for number, line in lines if text in line
            ][:4]
        if len(matches) >= _MOST_MATCHES:
            break
    return "\n".join(matches) or "no match"


def read_header(path: str, line: int = 1) -> str:
    lines = list(enumerate(_inside(path)[1].read_text(errors="replace").splitlines(), 1))
    return "\n".join(f"{number}: {text}" for number, text in lines[max(line, 1) - 1 :][:_MOST_LINES]) or "past the end"


def check_shared_layout(
    rows: int,
    columns: int,
    element_bytes: int,
    padding: int = 0,
    access_bytes: int = 4,
    stages: int = 1,
    swizzle: tuple[int, int, int] = (0, 0, 0),
    *,
    limit_bytes: int,
) -> str:
    if min(rows, columns, element_bytes, stages) < 1 or padding < 0 or access_bytes not in (4, 8, 16):
        raise ValueError("sizes must be positive, and access_bytes 4, 8 or 16")
    if len(swizzle) != 3 or not all(0 <= part < 16 for part in swizzle):
        raise ValueError("swizzle must be three numbers from 0 to 15")
    bits, base, shift = swizzle
    vector = max(1, access_bytes // element_bytes)
    # Hardware serves 128 bytes at a time, so only the threads of one such phase can conflict.
    threads = _BANKS * _BANK_BYTES // access_bytes

    def address(row: int, column: int) -> int:
        offset = row * (columns + padding) + column
        return (offset ^ (offset >> shift & ((1 << bits) - 1) << base)) * element_bytes

    def ways(places: list[tuple[int, int]]) -> int:
        words = defaultdict(set)
        for start in (address(*place) // _BANK_BYTES for place in places):
            for word in range(start, start + access_bytes // _BANK_BYTES):
                words[word % _BANKS].add(word)
        return max(map(len, words.values()))

    size = rows * (columns + padding) * element_bytes * stages
    across = ways([divmod(thread * vector, columns) for thread in range(threads)])
    down = ways([(thread, 0) for thread in range(min(threads, rows))])
    aligned = (columns + padding) * element_bytes % access_bytes == 0
    return (
        f"{size} bytes, which {'fits in' if size <= limit_bytes else 'EXCEEDS'} the limit of {limit_bytes}. "
        f"Along a row: {across}-way. Down a column: {down}-way. 1-way is free of conflicts."
        + ("" if aligned else f" Rows are NOT aligned to {access_bytes} bytes.")
    )
