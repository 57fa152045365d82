"""Uses the patched copy of fixtures/structure/library.py as a library's users would. It exits with 0 if all is well.

A program, since Triton's interpreter has to be chosen before Triton is imported.
"""

import contextlib
import copy
import functools
import importlib
import io
import pickle
import sys
import warnings
from unittest import mock

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize

warnings.simplefilter("ignore")
MODE, NAME = sys.argv[1:]
if MODE == "no-triton":
    sys.modules["triton"] = None
ours, theirs = importlib.import_module(NAME), importlib.import_module("unpatched")
x = torch.randn(3, 5, 8)
failures = []


def pair(make):
    made = []
    for module in (ours, theirs):
        torch.manual_seed(0)
        made.append(make(module))
    return made


@contextlib.contextmanager
def counting():
    """Gives a list that grows with each call that a fast path takes."""
    if MODE == "compiled":
        taken, compiled = [], torch.compile

        def note(function, **options):
            fused = compiled(function, backend="aot_eager")
            return lambda *args, **kwargs: (taken.append(1), fused(*args, **kwargs))[1]

        with mock.patch.object(torch, "compile", lambda f, **o: compiled(f, **o) if o else note(f)):
            yield taken
    elif MODE == "fused":
        from triton.runtime.interpreter import InterpretedFunction

        taken, launch = [], InterpretedFunction.run
        with mock.patch.object(InterpretedFunction, "run", lambda *a, **k: (taken.append(1), launch(*a, **k))[1]):
            yield taken
    else:
        yield []


def check(label, use, *, fast=False, gradients=False):
    """`use` takes the module. Where it works on the unpatched one, the patched one must give the same."""
    TAKEN.clear()
    try:
        with torch.set_grad_enabled(gradients):
            got, wanted = pair(use)
        assert type(got) is type(wanted)
        torch.testing.assert_close(got, wanted, check_stride=True)
        assert fast is None or bool(TAKEN) == (fast and MODE in ("fused", "compiled")), "the wrong path was taken"
    except Exception as error:
        failures.append(f"{label}: {type(error).__name__}: {str(error)[:400]}")


def transforms(label, make):
    def dual(m):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(make(m)(forward_ad.make_dual(x, x + 1))).tangent

    def saved(m):
        torch.jit.save(torch.jit.script(as_module(m)), file := io.BytesIO())
        return torch.jit.load(io.BytesIO(file.getvalue()))(x)

    def as_module(m):
        return make(m) if isinstance(make(m), nn.Module) else Calls(make(m))

    check(f"{label}", lambda m: make(m)(x), fast=True)
    check(f"{label}, pickled", lambda m: pickle.loads(pickle.dumps(make(m)))(x), fast=True)
    check(f"{label}, copied", lambda m: copy.deepcopy(make(m))(x), fast=True)
    check(f"{label} under fx", lambda m: torch.fx.symbolic_trace(make(m))(x + 1))
    check(f"{label} under make_fx", lambda m: make_fx(lambda x: make(m)(x))(x)(x + 1), fast=None)
    check(f"{label} scripted", lambda m: torch.jit.script(make(m))(x))
    check(f"{label} scripted and saved", saved)
    check(f"{label} traced", lambda m: torch.jit.trace(as_module(m), x, check_trace=False)(x + 1))
    check(f"{label} under vmap", lambda m: torch.vmap(make(m))(torch.stack((x, -x))))
    check(f"{label} under jvp", lambda m: torch.func.jvp(make(m), (x,), (x + 1,))[1])
    check(f"{label} with a dual tensor", dual)
    check(f"{label} compiled", lambda m: torch.compile(make(m), backend="eager", fullgraph=True)(x))
    check(f"{label} exported", lambda m: torch.export.export(as_module(m), (x,)).module()(x + 1))
    check(f"{label} on a subclass", lambda m: make(m)(x.as_subclass(Negating)))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Negating(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return -result if function in (nn.functional.linear, torch.rsqrt) else result


class Linear(nn.Module):
    """As an adapter's layer: the name and the attributes of the one that it wraps, and another result."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias

    def forward(self, x):
        return self.base(x) + 1


def guards():
    def changed(label, change, *, fast=False):
        def use(m):
            mlp = m.Mlp()
            with contextlib.ExitStack() as stack:
                if hasattr(undone := change(mlp, m), "__enter__"):
                    stack.enter_context(undone)
                return mlp(x)

        check(label, use, fast=fast)

    def doubled(function):
        return functools.wraps(function)(lambda *args: 2 * function(*args))

    def weight_as(kind):
        return lambda mlp, _: setattr(mlp.up, "weight", nn.Parameter(mlp.up.weight.as_subclass(kind)))

    twin = type("Linear", (nn.Linear,), {"__module__": nn.Linear.__module__, "bias": property(lambda _: None)})
    twin.__getattr__ = lambda self, name: 2 * nn.Linear.__getattr__(self, name) if name == "weight" else None
    modules = nn.modules.module
    changed("an adapter", lambda mlp, _: setattr(mlp, "up", Linear(mlp.up)))
    changed("a class that claims the name", lambda mlp, _: setattr(mlp.up, "__class__", twin))
    changed("a layer's forward", lambda mlp, _: setattr(mlp.up, "forward", doubled(mlp.up.forward)))
    changed("a class's forward", lambda *_: mock.patch.object(nn.Linear, "forward", doubled(nn.Linear.forward)))
    changed("a class's call", lambda *_: mock.patch.object(nn.Linear, "__call__", doubled(nn.Linear.__call__)))
    changed("a base's forward", lambda *_: mock.patch.object(nn.SiLU, "forward", doubled(nn.SiLU.forward)))
    changed("a method", lambda mlp, _: setattr(mlp, "mixed", doubled(mlp.mixed)))
    changed("a function", lambda _, m: mock.patch.object(m, "gated", doubled(m.gated)))
    changed("a class's constant", lambda _, m: mock.patch.object(m.Limits, "HIGHEST", 0.01))
    changed("a hook", lambda mlp, _: mlp.gate.register_forward_hook(lambda _, __, y: y + 1))
    changed("a pre-hook", lambda mlp, _: mlp.act.register_forward_pre_hook(lambda _, given: given[0] + 1))
    changed("a global hook", lambda *_: modules.register_module_forward_hook(lambda _, __, y: y + 1))
    changed("a parametrization", lambda mlp, _: parametrize.register_parametrization(mlp.up, "weight", nn.Tanh()))
    changed("a weight of a subclass", weight_as(Negating))
    changed("a bias", lambda mlp, _: setattr(mlp, "up", nn.Linear(8, 16)))
    changed("one more layer", lambda mlp, _: mlp.after.append(nn.Tanh()))
    changed("a hook on the whole", lambda mlp, _: mlp.register_forward_hook(lambda _, __, y: y + 1), fast=True)
    changed("another gain", lambda mlp, _: setattr(mlp, "gain", 7.0), fast=True)
    changed("a gain that is a tensor", lambda mlp, _: setattr(mlp, "gain", torch.tensor(0.5)))
    check("another eps", lambda m: m.norm(x, 4.0), fast=True)
    check("another eps of a layer", lambda m: m.Norm(3.0)(x), fast=True)
    check("transposed", lambda m: m.norm(x.transpose(0, 1)))
    check("empty", lambda m: m.norm(x[:0]))
    check("a negated view", lambda m: m.norm(torch.complex(x, x).conj().imag))
    check("frozen", lambda m: m.Mlp().requires_grad_(False)(x), fast=True, gradients=True)
    check("with gradients", lambda m: m.Mlp()(x).requires_grad, gradients=True)
    check("after all that", lambda m: m.Mlp()(x), fast=True)


with counting() as TAKEN:
    if MODE in ("fused", "compiled"):
        transforms("a module", lambda m: m.Mlp())
        transforms("a function", lambda m: m.norm)
    if MODE == "fused":
        guards()
    check("a first call", lambda m: m.Mlp()(m.norm(x)), fast=True)
sys.exit("\n".join(failures) or 0)
