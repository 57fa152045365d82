"""A patch of the `structure` proposer's, made for a source that a test gives."""

import runpy
import sys
import textwrap

import torch

from pytest_kernelpro.capture.call import Call
from pytest_kernelpro.capture.project import Project, code_of
from pytest_kernelpro.model import Profile
from pytest_kernelpro.patch import apply_diff
from pytest_kernelpro.proposers.problem import Problem
from pytest_kernelpro.proposers.structure import Structure
from pytest_kernelpro.search.tree import Evaluation, Tree

BLOCK = '''
    SLOPE = 0.1

    class Block(nn.Module):
        def __init__(self, stride=1, gain=2.0, norm=False):
            super().__init__()
            self.convolve, self.gain = nn.Conv2d(4, 16, 3, stride), gain
            if norm:
                self.norm = nn.Tanh()

        def forward(self, x, twice=False):
            """Keeps its docstring."""
            y = nn.functional.leaky_relu(self.convolve(x) * self.gain, SLOPE)
            y = self.norm(y) if hasattr(self, "norm") else y
            return y * 2 if twice or x.shape[0] > 8 else y
'''


def structure_for(project, source, make, *inputs, trains=False, **keywords):
    project.write("kernel.py", f"import torch\nfrom torch import nn\n\n{textwrap.dedent(source)}")
    function = make(runpy.run_path(str(project.root / "kernel.py")))
    with torch.set_grad_enabled(trains):
        outline = Call(function, inputs, keywords, Project(project.root)).outline
    definition, sources = ("kernel.py", code_of(function).co_firstlineno), {"kernel.py": project.read("kernel.py")}
    profile = Profile("f", "H100", 1, ())
    return Structure(Problem(project.root, "f", sources, definition, (), "sm_90", profile, outline=outline))


def first_patch(project, structure):
    tree = Tree(Evaluation("not-faster", "", 1.0))
    added, changed = apply_diff(project.root, structure.begin(tree.root, tree)().diff).items()
    project.write(*added).write(*changed)
    return added[1]


def patched_names(project, monkeypatch, module, region):
    """The patched file's globals, with its one region replaced by a word."""
    monkeypatch.syspath_prepend(project.root)
    names = runpy.run_path(str(project.root / "kernel.py"))
    fast = sys.modules.pop(module)
    assert hasattr(fast, region)
    setattr(fast, region, lambda *_: "fused")
    return names
