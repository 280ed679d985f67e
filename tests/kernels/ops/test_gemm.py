from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gemmtune.kernels import Config, Int4Linear, int4_gemm, quantize_int4, warmup
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.cuda import compiler
from gemmtune.kernels.cuda.devices import describe
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.formats.int4.format import Int4Key
from tests.samples import ROOT, assert_product, python, random_weights

N, K = 200, 384
GPU = torch.device("cuda:0")


@pytest.fixture
def layer(device):
    w, values = random_weights(Int4Key(N, K), device)
    return w, values, lambda *shape: torch.randn(shape, device=device).half()


@pytest.mark.parametrize("leading", [(), (0,), (1,), (17,), (2, 3), (2, 0, 3), (9000,)])
def test_any_leading_dimensions_work(layer, leading):
    w, values, randn = layer
    x, bias = randn(*leading, K), randn(N)
    assert_product(int4_gemm(x, w, bias), x, values, bias)


VIEWS = {
    "every other row": lambda randn: randn(10, K)[::2],
    "odd row stride": lambda randn: randn(5, K + 3)[:, :K],
    "unaligned start": lambda randn: randn(5 * K + 1)[1:].view(5, K),
    "transposed": lambda randn: randn(K, 5).T,
    "expanded": lambda randn: randn(1, K).expand(5, K),
    "permuted batch": lambda randn: randn(2, 3, K).transpose(0, 1),
    "needs grad": lambda randn: randn(5, K).requires_grad_(),
    "parameter": lambda randn: torch.nn.Parameter(randn(5, K)),
}


@pytest.mark.parametrize("view", VIEWS)
def test_strided_and_unaligned_inputs_work(layer, view):
    w, values, randn = layer
    x, bias = VIEWS[view](randn), randn(2 * N + 1)[1::2]
    assert_product(int4_gemm(x, w, bias), x, values, bias)


def test_out_may_be_strided_unaligned_or_the_input_itself(device):
    w, values = random_weights(Int4Key(K, K), device)
    x = torch.randn(70, K, device=device).half()
    before = x.clone()
    for out in (x.new_empty(70, K), x.new_empty(K, 70).T, x.new_empty(70 * K + 1)[1:].view(70, K), x):
        assert int4_gemm(x, w, out=out) is out
        assert_product(out, before, values)


def test_a_nan_stays_in_its_own_row(device):
    w, values = random_weights(Int4Key(N, 96, group_size=32), device)
    x = torch.randn(3, 96, device=device).half()
    x[1, 0] = torch.nan
    y = int4_gemm(x, w)
    assert y[1].isnan().all()
    assert_product(y[::2], x[::2], values)


def test_inference_mode_and_autocast_change_nothing(layer, device):
    w, _, randn = layer
    x = randn(5, K)
    expected = int4_gemm(x, w)
    with torch.inference_mode(), torch.autocast(device.type):
        assert torch.equal(int4_gemm(x, w), expected)


def test_mistakes_are_refused_by_name_even_after_a_good_call(layer):
    w, _, randn = layer
    x = randn(4, K)
    int4_gemm(x, w)
    for cause, call in {
        "packed for torch.float16": lambda: int4_gemm(x.bfloat16(), w),
        "x is on meta": lambda: int4_gemm(x.to("meta"), w),
        rf"\[\.\.\., {K}\]": lambda: int4_gemm(randn(4, K // 2), w),
        "pack_int4": lambda: int4_gemm(x, w.data),
        rf"bias must have the shape \[{N}\]": lambda: int4_gemm(x, w, randn(N + 1)),
        "bias must be torch.float16": lambda: int4_gemm(x, w, randn(N).float()),
        rf"out must have the shape \[4, {N}\]": lambda: int4_gemm(x, w, out=randn(5, N)),
        "no int4 instance of that name": lambda: int4_gemm(x, w, config=Config("nothing")),
        "KBatch must be from 1 to 4": lambda: int4_gemm(x, w, config=Config("cpu-64x128x256", 0)),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()


def test_torch_compile_needs_one_graph_for_every_m(layer, device):
    w, values, randn = layer
    bias = torch.nn.Parameter(randn(N))
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    torch.compiler.reset()
    compiled = torch.compile(lambda x: -int4_gemm(x, w, bias), fullgraph=True, dynamic=True, backend=backend)
    compiled(randn(5, K))
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in (randn(17, K), randn(300, K)):
            assert_product(-compiled(x), x, values, bias)


def test_the_custom_op_is_registered_correctly(layer):
    w, _, randn = layer
    results = torch.library.opcheck(torch.ops.gemmtune.int4_gemm, (randn(3, K), w.data, None, N, 128, False, None, 1))
    assert set(results.values()) == {"SUCCESS"}


def split_configs(key, m):
    """One config for each way of summing the parts of K."""
    found = catalog.candidates(Problem(key, m), describe(GPU))
    return list({(c.instance[:6], at.persistent): c for c, at in found.items() if at.parts > 1}.values())


@pytest.mark.gpu
def test_threads_and_streams_may_call_at_once():
    key = Int4Key(1024, 16384)
    w, _ = random_weights(key, GPU)
    jobs = [(torch.randn(32, key.k, device=GPU).half(), config) for config in split_configs(key, 32) * 3]
    expected = [int4_gemm(x, w, config=config) for x, config in jobs]
    torch.cuda.synchronize()

    def agrees(job, right):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(y, right) for y in [int4_gemm(job[0], w, config=job[1]) for _ in range(200)])

    with ThreadPoolExecutor(len(jobs)) as pool:
        assert list(pool.map(agrees, jobs, expected)) == [True] * len(jobs)
    with ThreadPoolExecutor(1) as pool:  # This thread's first contact with CUDA is our launch.
        out = torch.empty_like(expected[0])
        pool.submit(int4_gemm, jobs[0][0], w, out=out, config=jobs[0][1]).result()
    assert torch.equal(out, expected[0])


@pytest.mark.gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_call_launches_in_its_tensors_context_whichever_is_current(own_stream):
    """A second context stands in for a second GPU."""
    from cuda.bindings import driver as cu

    w, values = random_weights(Int4Key(N, K), GPU)
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        x, out = torch.randn(5, K, device=GPU).half(), torch.empty(5, N, device=GPU).half()
        int4_gemm(x, w, out=out).fill_(torch.nan)
        status, other = cu.cuCtxCreate(*[None] * (cu.CUDA_VERSION >= 13000), 0, GPU.index)
        assert not status
        try:
            int4_gemm(x, w, out=out)
            assert int(cu.cuCtxGetCurrent()[1]) == int(other)
        finally:
            cu.cuCtxDestroy(other)
        assert_product(out, x, values)


@pytest.mark.gpu
def test_graphs_may_replay_at_once_on_new_inputs():
    key = Int4Key(1024, 16384)
    w, _ = random_weights(key, GPU)
    runs = []
    for config in split_configs(key, 32) * 2:
        x, graph = torch.zeros(32, key.k, device=GPU).half(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = [int4_gemm(x, w, config=config) for _ in range(20)]
        runs.append((x, config, graph, results, torch.cuda.Stream()))
    for _ in range(5):
        for x, _, graph, _, stream in runs:
            with torch.cuda.stream(stream):
                x.normal_()
                graph.replay()
        torch.cuda.synchronize()
        assert all(torch.equal(y, int4_gemm(x, w, config=config)) for x, config, _, results, _ in runs for y in results)
        torch.cuda.synchronize()


@pytest.mark.gpu
def test_threads_on_the_default_stream_share_their_scratch():
    (w, values), config = random_weights(Int4Key(1024, 8192), GPU), Config("ampere-32x128x128-w2-s4", 8)
    xs = [torch.randn(32, w.k, device=GPU).half() for _ in range(64)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(xs, pool.map(lambda x: int4_gemm(x, w, config=config), xs), strict=True):
            assert_product(y, x, values)

    def allocations(stream):
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        with torch.cuda.stream(stream):
            int4_gemm(xs[0], w, config=config)
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before

    assert (allocations(torch.cuda.default_stream()), allocations(torch.cuda.Stream())) == (1, 2)


FIRST_CALL = """
import sys, torch
from gemmtune.kernels import Config, int4_gemm
from gemmtune.kernels.formats.int4.format import Int4Key
from tests.samples import random_weights
from tests.samples import assert_product

for n, config in ((4096, None), (1000, None), (1000, Config("triton-16x64x128-w4-s2", 2))):  # tuned, untuned, Triton
    w, values = random_weights(Int4Key(n, 4096), torch.device("cuda"))
    x, graph = torch.randn(9, 4096, device="cuda").half(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = int4_gemm(x, w, config=config)
    x.normal_()
    graph.replay()
    assert_product(y, x, values)
    print(n)
"""


@pytest.mark.gpu
def test_the_first_call_ever_may_be_captured(tmp_path):
    assert len(python("-c", FIRST_CALL, GEMMTUNE_CACHE=str(tmp_path)).split()) == 3


@pytest.mark.gpu
def test_nothing_compiles_after_warmup(monkeypatch):
    w, values = random_weights(Int4Key(1536, 2048, "bf16", 64), GPU)
    warmup([w], max_m=300)
    monkeypatch.delattr(compiler, "build")
    for m in range(1, 301):
        x = torch.randn(m, w.k, device=GPU).bfloat16()
        assert_product(int4_gemm(x, w), x, values)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 100, 1000])
def test_a_call_needs_little_memory_beyond_its_output(m):
    w, _ = random_weights(Int4Key(29696, 8192), GPU)
    x = torch.randn(m, w.k, device=GPU).half()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = int4_gemm(x, w)
    assert torch.cuda.max_memory_allocated() - before - y.nbytes < 40 << 20


def test_weights_on_the_meta_device_are_refused_after_a_good_call_too():
    x, w = torch.randn(5, 128).half(), quantize_int4(torch.randn(64, 128).half())
    int4_gemm(x, w)
    for call in (lambda: int4_gemm(x, w.to("meta")), lambda: Int4Linear(128, 64, bias=False, device="meta")(x)):
        with pytest.raises(ValueError, match="the weights are on meta"):
            call()


@pytest.mark.parametrize("instance", ["hopper-8x64x128-w1x2-s8", "ampere-8x64x128-w1-s4"])
def test_contiguous_rows_share_a_plan_whatever_the_stride_of_an_axis_of_one(emulated, instance):
    w, values = random_weights(Int4Key(64, 128), torch.device("cpu"))
    for stride in (131, 256, 128):
        x = torch.randn(256).half().as_strided((1, 128), (stride, 1))
        assert_product(int4_gemm(x, w, config=Config(instance)), x, values)


LOAD_EXPORTED = """
import sys, torch
import gemmtune.kernels.ops
program = torch.export.load(sys.argv[1])
print(program.module()(*program.example_inputs[0]).tolist())
"""


@pytest.mark.slow
def test_an_exported_program_runs_in_a_process_that_has_imported_the_ops(tmp_path):
    layer, x = Int4Linear.from_linear(torch.nn.Linear(128, 8).half()), torch.randn(3, 128).half()
    torch.export.save(torch.export.export(layer, (x,)), tmp_path / "layer.pt2")
    assert python("-c", LOAD_EXPORTED, tmp_path / "layer.pt2").strip() == str(layer(x).tolist())


def test_importing_the_ops_registers_every_one():
    defining = {each for each in (ROOT / "kernels/ops").glob("*/*.py") if "custom_ops.define(" in each.read_text()}
    modules = {f"gemmtune.kernels.ops.{each.parent.name}.{each.stem}" for each in defining}
    modules.remove("gemmtune.kernels.ops.tunable.traced")  # Declaring the user's kernel imports it.
    assert len(modules) > 5
    assert modules <= set(python("-c", "import sys, gemmtune.kernels.ops; print(*sys.modules)").split())
