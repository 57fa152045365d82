"""What the adapters assume of private APIs. When a new release breaks one, this names it."""

import inspect
from types import SimpleNamespace

import pytest
import torch

from pytest_kernelpro.capture import dispatcher_adapter, torch_adapter
from pytest_kernelpro.measure.work import count_work


def parameters(function):
    return list(inspect.signature(function).parameters)


def test_triton():
    pytest.importorskip("triton")
    from triton.compiler.compiler import CompiledKernel
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.jit import JITFunction

    assert parameters(JITFunction.run) == ["self", "args", "grid", "warmup", "kwargs"]
    assert "self._do_compile(" in inspect.getsource(JITFunction.run)
    assert ".autotune.json" in inspect.getsource(Autotuner.check_disk_cache)
    assert parameters(Autotuner._bench) == ["self", "args", "config", "meta"]
    assert parameters(Autotuner.prune_configs) == ["self", "kwargs"]
    assert parameters(CompiledKernel._init_handles) == ["self"]
    for launcher in (JITFunction.run, CompiledKernel.__getitem__):
        assert ".launch_metadata(" in inspect.getsource(launcher)


def test_triton_decorators_are_layers_that_hand_on_keywords():
    triton = pytest.importorskip("triton")

    innermost = SimpleNamespace(arg_names=["n"], fn=parameters, run=lambda *args, **kwargs: kwargs)
    heuristics = triton.heuristics({"num_warps": lambda args: args["num_warps"] * args["n"]})(innermost)
    autotuner = triton.autotune([triton.Config({"BLOCK": 8}, num_warps=2)], key=[])(heuristics)

    assert (autotuner.fn, heuristics.fn, list(heuristics.values)) == (heuristics, innermost, ["num_warps"])
    assert autotuner.configs[0].pre_hook is None
    assert {"grid": (1,), "warmup": False, "BLOCK": 8, "num_warps": 8}.items() <= autotuner[(1,)](4).items()


def test_the_tensors_that_a_kernel_writes_are_read_from_its_ir():
    triton = pytest.importorskip("triton")
    import triton.language as tl
    from triton.backends.compiler import GPUTarget

    from pytest_kernelpro.capture.frontends.triton_adapter.written import written_pointers

    @triton.jit
    def kernel(read, looped, branched, described, table, n, COMPUTED: tl.constexpr):
        for _ in range(n):
            tl.store(looped, tl.load(read))
            read, looped = read + 1, looped + 1
        target = branched + tl.load(table) if n > 3 else looped
        while n > 5:
            target, n = target + 1, n - 1
        tl.atomic_add(target, 1.0)
        tl.make_tensor_descriptor(described, [n, 8], [8, 1], [8, 8]).store([0, 0], tl.zeros((8, 8), tl.float32))
        if COMPUTED:
            tl.store(tl.load(table).to(tl.pointer_type(tl.float32)), 1.0)

    def written(computed):
        types = dict(zip(kernel.arg_names, [*["*fp32"] * 4, "*i64", "i32", "constexpr"], strict=True))
        source = triton.compiler.ASTSource(kernel, types, {"COMPUTED": computed})
        return written_pointers(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ttir"])

    assert (written(False), written(True)) == ((False, True, True, True, False), None)


def test_torch_dispatcher():
    aten, x = torch.ops.aten, torch.ones(2)

    assert dispatcher_adapter.full_name(aten.add.Tensor) == "aten::add.Tensor"
    assert dispatcher_adapter.only_decomposes(aten.square.default)
    assert dispatcher_adapter.decomposed(aten.square.default, (x + 1,), {}).tolist() == [4, 4]
    assert dispatcher_adapter.written_arguments(aten.add.out, (x + 1, x + 1), {"out": x}) == [x]
    assert dispatcher_adapter.takes_shape_from_values(aten.nonzero.default)
    assert "_lazy_init()" in inspect.getsource(torch.cuda.current_device)
    with torch.library._scoped_library("contract", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: 2 * x, "CUDA")
        assert ("contract::twice", "CUDA") in dispatcher_adapter.python_registrations()
        dispatcher_adapter.register(
            library, "contract::twice", "CPU", dispatcher_adapter.present_kernel("contract::twice", "CUDA")
        )
        assert torch.ops.contract.twice(x).tolist() == [2, 2] and dispatcher_adapter.is_alive(library)
    assert not dispatcher_adapter.is_alive(library)


def test_torch_operators_are_seen_and_counted():
    a = torch.ones(4, 8)

    _, work = count_work(lambda: (a @ a.T).view(-1).relu())

    assert (work.operators, work.matrix_flops) == (["mm", "relu"], 2 * 4 * 8 * 4)


def test_torch_hooks():
    from torch._dynamo import convert_frame, eval_frame
    from torch._inductor.output_code import CompiledFxGraph

    assert "_engine_run_backward(" in inspect.getsource(torch.autograd.backward)
    assert "_callback_from_stance(" in inspect.getsource(eval_frame._TorchDynamoContext)
    assert eval_frame._stance.stance == "default"
    assert "self.current_callable" in inspect.getsource(CompiledFxGraph.__call__)
    assert "exceeds_recompile_limit(" in inspect.getsource(convert_frame._compile)
    assert parameters(convert_frame._compile)[0] == "code"
    assert "_prepare_trace" in inspect.getsource(torch.profiler.profiler._KinetoProfile.prepare_trace)
    assert parameters(torch.cuda._sleep) == ["cycles"]
    torch.set_default_device("meta")
    try:
        assert torch_adapter.default_device_of(torch.ones) == torch.device("meta")
    finally:
        torch.set_default_device(None)


def test_pytest_benchmark(pytestconfig):
    from pytest_benchmark.stats import Metadata

    assert parameters(Metadata) == ["fixture", "iterations", "options"]
    assert isinstance(pytestconfig._benchmarksession.benchmarks, list)
