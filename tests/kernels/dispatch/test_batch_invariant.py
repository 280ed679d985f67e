"""The batch-invariant mode: what the dispatcher offers, and the bits that result."""

import functools
import warnings
from dataclasses import replace

import pytest
import torch

from gemmtune.kernels import (
    Config,
    batched_gemm,
    fused_moe,
    grouped_gemm,
    int4_gemm,
    int4x4_gemm,
    load_table,
    pack_int4x4,
    quantize_int4,
    set_batch_invariant,
    tunable,
    warmup,
)
from gemmtune.kernels.core import table_file
from gemmtune.kernels.core.errors import CompileError, InputError
from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.core.keys.registry import make_key
from gemmtune.kernels.core.problem import Device, Problem
from gemmtune.kernels.core.table import Entry, Row, Table
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch import catalog, dispatcher
from gemmtune.kernels.dispatch.dispatcher import Dispatcher
from gemmtune.kernels.families.cpu.instances import CpuInstance
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.ops.dense.gemm import dense_gemm
from gemmtune.tuner.measure import verification
from gemmtune.tuner.shapes.presets import PRESETS
from tests.samples import A100, H100, KEY, MI300, entry, environment, random_weights

CPU, SMALL = torch.device("cpu"), Int4Key(200, 2048)
WHOLE, HALVES, OTHER_HALVES = Config("cpu-64x128x256"), Config("cpu-64x128x256", 2), Config("cpu-512x256x512", 2)
ODD = [Int4Key(4095, 7392, "bf16", 32, zero_points=True), Int4Key(1001, 2880, group_size=64)]
EVERY_M = (*range(1, 513), 1024, 4096, 8192)


def has_equal_bits(multiply, key, device, ms):
    """Whether one row gives the same result first, last and in the middle of each batch.

    A bias cancels that row's product, so that the rounding of every partial sum shows in 16 bits.
    """
    w, values = random_weights(key, device)
    others = torch.randn(max(ms) + 1, key.k, device=device).mul(16).to(w.dtype)
    row, first = others[-1], None
    bias = -(values @ row.float()).to(w.dtype)
    for m in ms:
        x, places = others[:m].clone(), [0, m // 2, m - 1]
        x[places] = row
        y = multiply(x, w, bias)[places].view(torch.int16)
        first = y[0] if first is None else first
        if not (y == first).all():
            return False
    return True


def from_a_graph(x, w, bias):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = dense_gemm(x, w, bias)
    graph.replay()
    return y


def stacked(x, w, bias):
    """Equal experts, whose boundaries move with M."""
    counts = torch.tensor([len(x) // 3, 0, len(x) - len(x) // 3], device=x.device)
    return grouped_gemm(x, PackedWeight.of(torch.stack([w.data] * 3), w.key), counts, bias=bias.repeat(3, 1))


def listed(x, w, bias):
    """Beside a group of twice the depth, which sets the parts of K."""
    deep, _ = random_weights(replace(w.key, k=2 * w.k), x.device)
    return grouped_gemm([x, x.repeat(1, 2)[1:]], [w, deep], bias=[bias, None])[0]


def has_equal_bits_from_experts(device, ms, **options):
    """Likewise for a token of `fused_moe`, among others with routings of their own."""
    shapes = (4, 2 * 192, 1152), (4, 1152, 192)
    w13, w2 = (quantize_int4(torch.randn(shape, device=device).half() / 16, group_size=64) for shape in shapes)
    results = []
    tokens = torch.randn(max(ms) + 1, 1152, device=device).half()
    for m in ms:
        picks, places = torch.arange(1, m + 1), [0, m // 2, m - 1]
        picks[places] = 0
        weights, ids = tokens[picks, :4].float().softmax(1).topk(3)
        results += fused_moe(tokens[picks], w13, w2, weights, ids, **options)[places]
    return all(torch.equal(results[0], each) for each in results)


def table_of(key, *configs):
    """The configs change after M = 1, 2 and so on."""
    rows = [Row(m, m if m < len(configs) else None, config, "") for m, config in enumerate(configs, 1)]
    return Entry(devices.environment(CPU), key, rows)


@pytest.fixture
def load(tmp_path):
    def load(*entries):
        (tmp_path / "table.json").write_text(table_file.dumps(Table(entries)))
        load_table(tmp_path / "table.json")

    return load


@pytest.mark.gpu
@pytest.mark.parametrize("is_on", [True, False])
@pytest.mark.parametrize("key", [*(Int4Key(*shape) for shape in PRESETS["qwen2-72b"]), *ODD], ids=str)
def test_on_a_gpu_a_row_has_equal_bits_at_every_m_only_in_the_mode(key, is_on):
    set_batch_invariant(is_on)
    if is_on:
        warmup([random_weights(key, "cuda:0")[0]])
    assert has_equal_bits(dense_gemm, key, "cuda:0", EVERY_M) is is_on


@pytest.mark.gpu
@pytest.mark.parametrize("key", [make_key(op, {"n": 1001, "k": 2880}) for op in ("int8", "mxfp4", "nvfp4")], ids=str)
def test_on_a_gpu_graphs_and_experts_keep_the_bits(key):
    def either(x, w, bias):
        return (from_a_graph if len(x) % 2 else dense_gemm)(x, w, bias)

    set_batch_invariant(True)
    assert has_equal_bits(either, key, "cuda:0", (1, 2, 70, 71, 1023))
    assert has_equal_bits(stacked, key, "cuda:0", (1, 70, 1023))


@pytest.mark.slow
@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize("is_on", [True, False])
def test_emulated_a_row_has_equal_bits_only_in_the_mode(is_on):
    set_batch_invariant(is_on)
    assert has_equal_bits(dense_gemm, Int4Key(70, 2880, group_size=64), CPU, (1, 7, 200)) is is_on


@pytest.mark.usefixtures("emulated")
def test_emulated_a_list_of_groups_keeps_its_bits_from_a_cluster_to_a_single_block(load, monkeypatch):
    monkeypatch.setattr(devices, "environment", lambda device: environment(devices.describe(device)))
    key = GroupedKey(70, 1280, groups="70x640+70x1280", batch_invariant=True)
    load(table_of(key, Config("hopper-8x64x128-w1x1-s4", 3), Config("hopper-64x128x128-w2x1-s6-serial", 3)))
    set_batch_invariant(True)
    assert has_equal_bits(listed, Int4Key(70, 640), CPU, (1, 9))


@pytest.mark.parametrize("is_on", [True, False])
def test_on_the_cpu_the_mode_takes_its_own_rows_and_never_the_ordinary_ones(load, bound, is_on):
    load(table_of(SMALL, WHOLE, HALVES), table_of(SMALL.as_batch_invariant(), HALVES, OTHER_HALVES))
    set_batch_invariant(is_on)
    assert has_equal_bits(dense_gemm, SMALL, CPU, (1, 2, 65, 513)) is is_on
    assert set(bound) == {HALVES, OTHER_HALVES if is_on else WHOLE}


@pytest.mark.parametrize("multiply", [dense_gemm, stacked])
@pytest.mark.parametrize("op", ["int4", "int8", "mxfp4", "nvfp4"])
def test_on_the_cpu_the_fallback_keeps_the_bits_for_any_number_of_threads(op, multiply, monkeypatch):
    def in_threads(x, w, bias):
        threads = torch.get_num_threads()
        torch.set_num_threads(1 + len(x) % 3)
        try:
            return multiply(x, w, bias)
        finally:
            torch.set_num_threads(threads)

    monkeypatch.setenv("GEMMTUNE_BATCH_INVARIANT", "1")
    assert has_equal_bits(in_threads, make_key(op, {"n": 201, "k": 1152}), CPU, (1, 2, 3, 5, 16, 33, 64, 65, 600))


@pytest.mark.gpu
def test_on_hopper_fp8_activations_keep_the_bits():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    set_batch_invariant(True)
    assert has_equal_bits(functools.partial(dense_gemm, activations="fp8"), SMALL, "cuda:0", (1, 2, 33, 600))


def test_fused_moe_gives_a_token_the_same_bits_in_any_batch(device):
    set_batch_invariant(True)
    assert has_equal_bits_from_experts(device, (1, 2, 7, 64, 300))
    assert has_equal_bits_from_experts(device, (1, 70), activation="swigluoai", interleaved=True)


@pytest.mark.usefixtures("emulated")
def test_emulated_fused_moe_does_so_too():
    set_batch_invariant(True)
    assert has_equal_bits_from_experts(CPU, (1, 100))


@pytest.mark.parametrize("device", [H100, A100, MI300], ids=lambda each: each.arch)
def test_every_choice_at_every_m_has_one_order(device):
    serving, key = Dispatcher(batch_invariant=True), KEY.as_batch_invariant()
    configs = {each.config for m in (1, 17, 300, 10**6) for each in serving.choices(Problem(KEY, m), device)}
    assert {catalog.order(key, config) for config in configs} == {serving.order(KEY, device)} != {None}


def test_a_row_of_another_order_warns_and_the_entrys_order_serves():
    key, cluster = KEY.as_batch_invariant(), "hopper-16x64x128-w1x1-s4"
    shipped = Table([entry(key, small=Config(cluster, 2), large=Config(cluster, 2))])
    serving = Dispatcher(Table([entry(key, small=Config(cluster, 4), large=Config(cluster, 1))]), shipped)
    with pytest.warns(UserWarning, match="it sums in the order wgmma-64, and this key's is wgmma-16"):
        assert catalog.order(key, serving.resolve(Problem(key, 17), H100)) == "wgmma-16+16+16+16"


def test_configs_that_do_not_compile_never_change_the_order(load, bound, monkeypatch):
    def bind(self, problem, kbatch, operands, bind=CpuInstance.bind):
        if is_broken(Config(self.name, kbatch)):
            raise CompileError("it spills")
        return bind(self, problem, kbatch, operands)

    load(table_of(key := SMALL.as_batch_invariant(), HALVES))
    set_batch_invariant(True)
    monkeypatch.setattr(CpuInstance, "bind", bind)
    (w, _), x = random_weights(SMALL, CPU), torch.randn(2, SMALL.k).half()
    with warnings.catch_warnings(action="ignore"):
        is_broken = HALVES.__eq__
        int4_gemm(x, w)
        assert [catalog.order(key, each) for each in bound] == [catalog.order(key, HALVES)]
        is_broken = lambda config: config.kbatch == 2  # noqa: E731
        with pytest.raises(CompileError, match="no instance"):
            int4_gemm(x[:1], w)


def test_a_named_config_must_have_the_keys_order(load):
    load(table_of(SMALL.as_batch_invariant(), HALVES))
    set_batch_invariant(True)
    (w, _), x = random_weights(SMALL, CPU), torch.randn(2, SMALL.k).half()
    assert torch.equal(int4_gemm(x, w, config=OTHER_HALVES), int4_gemm(x, w))
    with pytest.raises(InputError, match="it sums in the order"):
        int4_gemm(x, w, config=WHOLE)


def test_what_cannot_keep_the_promise_raises_though_it_was_planned_before(declarations):
    @tunable(space={"tile": [1]}, inputs=lambda m, n, k, device: (), reference=torch.mm, sizes=lambda a, b: (4, 4, 4))
    def own(a, b, *, tile):
        return a @ b

    a, nibbles = torch.randn(1, 4, 4).half(), pack_int4x4(torch.ones(4, 4, dtype=torch.int8))
    calls = lambda: own(a[0], a[0]), lambda: batched_gemm(a, a)
    for call in calls:
        call()
    set_batch_invariant(True)
    for call in calls:
        with pytest.raises(InputError, match="cannot be batch-invariant on cpu"):
            call()
    with pytest.raises(InputError, match="cannot be batch-invariant on Tesla"):  # Only torch's operations run there.
        dispatcher.current.resolve(Problem(KEY, 1), Device("Tesla T4", "sm_75", 40))
    assert (int4x4_gemm(nibbles, nibbles) == 4).all()  # Integers are exact in any order.


def test_the_function_outranks_the_variable_and_outlasts_a_new_table(monkeypatch):
    monkeypatch.setenv("GEMMTUNE_BATCH_INVARIANT", "true")
    for asked, is_on in ((False, False), (None, True)):
        set_batch_invariant(asked)
        load_table(None)
        assert dispatcher.current.is_batch_invariant is is_on
    with pytest.raises(InputError, match="not '0'"):
        set_batch_invariant("0")


@pytest.mark.slow
def test_torch_compile_follows_the_mode_with_a_graph_of_its_own(load, bound):
    load(table_of(SMALL, WHOLE), table_of(SMALL.as_batch_invariant(), HALVES))
    (w, _), x, graphs = random_weights(SMALL, CPU), torch.randn(2, SMALL.k).half(), []
    compiled = torch.compile(lambda x: int4_gemm(x, w), fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for is_on in (False, True, False):
        set_batch_invariant(is_on)
        compiled(x)
    assert bound == [WHOLE, HALVES, WHOLE]
    assert len(graphs) == 2  # One for both might replay a CUDA graph from the other mode.


def test_verify_finds_rows_whose_bits_differ_though_they_claim_one_order(monkeypatch):
    def faults(*configs):
        return [each.fault for each in verification.verify(Table([table_of(key, *configs)]), CPU)]

    key = Int4Key(64, 1024, "bf16", batch_invariant=True)
    monkeypatch.setattr(Int4Key, "buckets", (64,))
    assert faults(HALVES, OTHER_HALVES) == [None, None]
    assert "it sums in the order" in faults(HALVES, WHOLE)[1]
    monkeypatch.setattr(CpuInstance, "summation_order", lambda *_: "one")
    assert faults(HALVES, WHOLE) == [None, "at M=2 a row has other bits than it has elsewhere"]
