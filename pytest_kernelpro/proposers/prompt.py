"""What a model is told. It gets diagnoses, never a dump of counters, and never an input's values."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from pytest_kernelpro.patch import apply_diff, without_mark
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.search.tree import Node, Times, Tree
from pytest_kernelpro.target import Target
from pytest_kernelpro.wording import duration

_MEMORY_LINES = 25
_LANGUAGES = {
    "any": "Triton, CUDA C++ or CuTe on a GPU, vectorised C++ on a CPU, or better PyTorch: whichever is fastest",
    "triton": "Triton",
    "cuda": "CUDA C++, with no library call for the main work",
    "cute": "CUDA C++ with CuTe, with no library call for the main work",
    "cpp": "vectorised C++",
}
_ENERGY = (
    "Energy is a second objective. Speed comes first, and among equally fast versions the one that uses less energy "
    "wins, even if it is only as fast as the original. Energy goes to DRAM traffic, sectors that are fetched and not "
    "used, spills, and every instruction that is executed."
)
_BACKWARD = (
    "This is a training call. The backward pass is timed with the forward pass, and the time above is their sum. "
    "A fast path has to compute the gradients too."
)
_OTHER_CALLS = "Other calls, on which it must stay right and get no slower:"

BUILD_EXAMPLE = '''\
@functools.cache
def _library():
    """Built once for each source. None where it cannot be built, and then the original code runs."""
    command = ["nvcc", "-O3", "-arch=sm_90", "-shared", "-Xcompiler", "-fPIC", "kernel.cu", "-o", "kernel.so"]
    cache = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or Path.home() / ".cache/torch_extensions")
    library = cache / f"kernel_{hashlib.sha256(repr((command, _SOURCE)).encode()).hexdigest()[:16]}.so"
    try:
        if not library.exists():
            cache.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cache) as folder:
                Path(folder, "kernel.cu").write_text(_SOURCE)
                subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
                Path(folder, "kernel.so").replace(library)  # another process never sees half a file
        return ctypes.CDLL(str(library))
    except OSError:  # no compiler, or nowhere to write
        return None
    except subprocess.CalledProcessError as error:
        if "PYTEST_CURRENT_TEST" in os.environ:  # a test must not pass on the fallback unnoticed
            raise RuntimeError(error.stderr) from None
        warnings.warn(f"the kernel could not be built: {error.stderr}")
        return None'''

INSTRUCTIONS = f"""\
You make kernels faster. Your reply becomes a patch that a maintainer will review, so write clear, commented code.

An independent judge runs it in another process, and rejects it unless all of this holds:
- It is as accurate as the original, measured against fp64. Lower precision, TF32 included, is a wrong result unless
  the original uses it.
- It is right on hidden inputs: other values, scalar arguments and defaults, very large and small scales, large offsets,
  rows of zeros, other sizes with ragged tails, a batch of one, other strides, unaligned addresses, and a module's other
  mode. A fast path for some inputs or data types must check for them and otherwise fall back to the original code.
- Names, signatures, output shapes, types and memory formats stay, and so do gradients where the original has them.
- It changes no input or global setting, keeps no result between calls, returns fresh memory, gives the same bits each
  time if the original does, and does all its work on the current stream.
- If it builds C++ or CUDA, it gives the same results with no compiler installed, and a second process does not compile
  again. There is no network.

A library has to be able to take the patch. Put new kernels and their guard into a new file beside the source, and keep
the original code as the fallback, so that the source still imports without Triton:

```python
try:
    from ._layers_norm_fast import fast_norm  # with no dot if the source is not in a package
except ImportError:
    fast_norm = None


def norm(x, weight, eps):
    if not torch.jit.is_scripting():
        fast = fast_norm(x, weight, eps) if fast_norm else None  # None for a call that it was not written for
        if fast is not None:
            return fast
    ...
```

The guard takes only what the kernel handles. It asks `type(x) in (torch.Tensor, torch.nn.Parameter)` and
`type(layer) is torch.nn.Linear`, never a class's name or `isinstance`. It steps aside for a layer that it would skip if
that has hooks or a replaced `forward`, for gradients that it does not compute, and under torch.compile,
torch.jit.trace, vmap and forward-mode AD, but not for a dispatch mode, through which the judge reads your kernels.
Numbers such as `eps` are arguments of the kernel. NaN and infinities come out as in the original.

Keep native source in a string in the new file, and build it on first use, like this:

```python
{BUILD_EXAMPLE}
```

Reply in this form, and think in words before you write code:

IDEAS:
1. an approach, in one line
2. a different approach, not a variation of the first
3. a third
CHOSEN: the one that you implement, in one line
NOTE: one line that later attempts should know (optional)
FILE: path/of/a/source.py
```python
the whole new file
```

Give one FILE block for each file that you change or add. For a long file you may give a ```diff block instead."""


@dataclass(frozen=True)
class Prompt:
    # The same for every request about one kernel, so that it can be cached.
    task: str
    turn: str

    def __str__(self) -> str:
        return f"{INSTRUCTIONS}\n\n{self.task}\n\n{self.turn}\n"


def texts_at(problem: Problem, node: Node) -> dict[str, str]:
    """The sources as that node has them."""
    return problem.sources | (apply_diff(problem.root, node.proposal.diff) if node.proposal.diff else {})


def plan_turn(node: Node) -> dict[str, Any]:
    """Which idea the node's next child is to take. The first reply at a node lists ideas for the later ones."""
    if not node.evaluation.works:
        return {}
    states = [child.proposal.state for child in node.children]
    listed = list(dict.fromkeys(idea for state in states for idea in state.get("other_ideas", ())))
    untried = [idea for idea in listed if idea not in [state.get("assigned") for state in states]]
    return {"assigned": untried[node.pending]} if node.pending < len(untried) else {"rank": node.pending % 3 + 1}


def build(problem: Problem, node: Node, tree: Tree, plan: dict[str, Any], feedback: str) -> Prompt:
    evaluation, parts = node.evaluation, []
    changed = {name: text for name, text in texts_at(problem, node).items() if text != problem.sources.get(name)}
    if node.parent is None:
        parts.append("# Mode: first draft\nStart from the original above.")
    elif evaluation.works:
        parts.append(
            f"# Mode: optimise\nThis version is right, and runs at {node.speedup:.2f} times the original's speed."
        )
    else:
        parts.append(f"# Mode: repair\nThis version was rejected as {evaluation.outcome}: {evaluation.reason[:2000]}")
        parts += [_fenced(evaluation.details, "text")] if evaluation.details else []
    if node.parent:
        parts += [f"Its idea: {node.proposal.idea}", _files(changed)]
    if node.parent and evaluation.works and evaluation.times:
        parts.append("\n".join(["# Times of this version", *_times(problem, evaluation.times)]))
    if feedback == "diagnoses" and evaluation.diagnoses:
        parts.append("# Diagnosis of this version\n" + "\n".join(f"- {line}" for line in evaluation.diagnoses))
    elif feedback == "raw" and evaluation.raw_metrics:
        parts.append(f"# Measurements of this version\n{evaluation.raw_metrics}")
    if memory := _memory(tree):
        parts.append("# Earlier in this search\n" + "\n".join(f"- {line}" for line in memory))
    if not evaluation.works:
        parts.append("Find the cause and mend it. Keep the idea.")
    elif "assigned" in plan:
        parts.append(f"Implement this idea: {plan['assigned']}")
    else:
        parts.append(f"List three ideas that have not been tried, best first, and implement number {plan['rank']}.")
    return Prompt(_task(problem), "\n\n".join(parts))


def _task(problem: Problem) -> str:
    profile = problem.profile
    lines = [f"# Task\nMake `{problem.name}` faster. It takes {duration(profile.median_us)} on {profile.device}."]
    lines += [_BACKWARD] if problem.times_backward else []
    target = Target(problem.arch)
    if gpu := target.card:
        lines.append(
            f"The GPU is {problem.arch}: {problem.multiprocessors} multiprocessors, each with 65,536 registers, and up "
            f"to {gpu.shared_bytes >> 10} KiB of shared memory a block. Tensor cores: {target.matrix_instructions}."
        )
    lines += [_ENERGY] if problem.saves_energy else []
    lines += [f"Write {_LANGUAGES[problem.language]}.", f"Installed: {', '.join(problem.toolchain)}."]
    lines += ["The test calls it with:", *(f"- {line}" for line in problem.inputs)]
    if problem.other_calls:
        lines += [_OTHER_CALLS, *(f"- {line}" for line in problem.other_calls)]
    if problem.promises:
        lines += [f"You may take this for granted, whatever the rules above say: {'; '.join(problem.promises)}."]
    if problem.times:
        lines += ["", "# Times of the original", *_times(problem, problem.times)]
    if yardsticks := sorted(problem.yardsticks_us.items(), key=lambda item: item[1]):
        lines += [
            "",
            "# PyTorch on the same call, best first",
            *(f"- {name}: {duration(us)}" for name, us in yardsticks),
        ]
    if problem.reference:
        lines += [
            "",
            "# The reference",
            "The test compares the result with this.",
            _fenced(problem.reference, "python"),
        ]
    lines += ["", "# The original", "You may change only these files, and add files beside them.", ""]
    return "\n".join((*lines, _files(problem.sources)))


def _times(problem: Problem, times: Times) -> list[str]:
    lines = [
        f"- {name[:120]}: {duration(total_us)}" + (f" in {count} calls" if count > 1 else "")
        for name, (count, total_us) in times.items()
    ]
    return lines if Target(problem.arch).is_gpu else ["Of PyTorch's operators, each timed alone:", *lines]


def _files(texts: dict[str, str]) -> str:
    languages = {".py": "python", ".cu": "cuda"}
    return "\n\n".join(
        f"FILE: {name}\n{_fenced(text, languages.get(PurePosixPath(name).suffix, 'cpp'))}"
        for name, text in texts.items()
    )


def _fenced(text: str, language: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    plain = without_mark(text).replace("\r\n", "\n").rstrip().encode(errors="replace").decode()
    return f"{fence}{language}\n{plain}\n{fence}"


def _memory(tree: Tree) -> list[str]:
    """What worked, what failed and what mended it, the models' own notes, and the headers that they found useful."""
    best = tree.ranking()[:3]
    lines = []
    for node in sorted({*best, *tree.nodes[1:][-_MEMORY_LINES:]}, key=lambda node: node.id):
        result = (
            f"{node.speedup:.2f}×"
            if node.evaluation.works
            else f"{node.evaluation.outcome} ({node.evaluation.reason[:160]})"
        )
        mended = node.parent and not node.parent.evaluation.works and node.evaluation.works
        note = f" Note: {node.proposal.state['note']}" if node.proposal.state.get("note") else ""
        repair = f", which mended #{node.parent.id}" if mended and node.parent else ""
        lines.append(f"#{node.id}{repair}: {node.proposal.idea}: {result}.{note}")
    files = dict.fromkeys(
        name for node in tree.nodes if node.evaluation.works for name in node.proposal.state.get("read", ())
    )
    return lines + ([f"Headers that helped: {', '.join(files)}"] if files else [])
