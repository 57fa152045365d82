"""A function's calls and its reference, as a prompt shows them."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from pytest_kernelpro.capture.call import TensorOutline, name_of
from pytest_kernelpro.capture.project import Project
from pytest_kernelpro.check.kernel_call import KernelCall
from pytest_kernelpro.patch import read_source, without_mark
from pytest_kernelpro.proposers.source_edits import function_at, parse

_MOST_ITEMS = 8


def arguments_in_words(record: KernelCall) -> str:
    """Such as `bfloat16[8, 2048], eps=1e-05`."""
    outline = record.call.outline
    named = (f"{name}={_in_words(value)}" for name, value in outline.kwargs.items())
    return ", ".join((*map(_in_words, outline.args), *named)) or "no arguments"


def _in_words(value: object) -> str:
    if isinstance(value, TensorOutline):
        is_dense = torch.empty_strided(value.shape, value.strides, device="meta").is_contiguous()
        strides = "" if is_dense else f" with strides {value.strides}"
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_in_words, value[:_MOST_ITEMS]))}{', ...' if value[_MOST_ITEMS:] else ''}]"
    is_plain = value is None or isinstance(value, int | float | torch.dtype)
    return repr(value) if is_plain else f"a {type(value).__name__}"


def reference_in_words(reference: Callable[..., Any], project: Project) -> str:
    """Its source if it is the project's, without the marker that may stand around it. Otherwise its name."""
    code = getattr(inspect.unwrap(reference), "__code__", None)
    if code and project.relative(code.co_filename) and Path(code.co_filename).is_file():
        text = without_mark(read_source(Path(code.co_filename)))
        lambdas = (n for n in ast.walk(parse(text)) if isinstance(n, ast.Lambda) and n.lineno == code.co_firstlineno)
        node = next(lambdas, None) if code.co_name == "<lambda>" else function_at(text, code.co_firstlineno)
        if node and (source := ast.get_source_segment(text, node, padded=True)):
            return textwrap.dedent(source).strip()
    return ".".join(filter(None, (getattr(reference, "__module__", ""), name_of(reference))))
