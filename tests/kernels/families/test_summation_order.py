"""CUDA configs that name the same order of summation give the same bits."""

import collections

import pytest
import torch

from gemmtune.kernels import Config, grouped_gemm, int4_gemm
from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.cuda import devices
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.kernels.formats.packed.weight import PackedWeight
from tests.samples import H100, assert_product, random_weights

CLUSTER, DEEP, SERIAL = "hopper-8x64x128-w1x1-s4", "hopper-16x64x256-w1x1-s4", "hopper-64x128x128-w2x1-s6-serial"
SLICED, STREAM_K, AMPERE = "hopper-8x64x128-w1x2-s8", "hopper-8x128x256-w2x1-s4-stream", "ampere-8x64x128-w1-s4"


def order(key, config):
    return catalog.instances(key)[config.instance].summation_order(key, config.kbatch)


@pytest.mark.parametrize(
    ("k", "instance", "kbatch", "name"),
    [
        (8192, CLUSTER, 3, "wgmma-22+21+21"),
        (8192, SERIAL, 3, "wgmma-22+21+21"),
        (8192, DEEP, 3, "wgmma-22+22+20"),
        (2880, DEEP, 2, "wgmma-12+11"),
        (192, CLUSTER, 8, "wgmma-1+1"),
        (8192, STREAM_K, 1, "wgmma-64"),
        (8192, STREAM_K, 2, None),
        (8192, SLICED, 1, None),
        (8192, AMPERE, 1, "mma"),
        (8192, AMPERE, 2, None),
    ],
)
def test_an_order_names_the_parts_of_k(k, instance, kbatch, name):
    assert order(Int4Key(64, k, group_size=64), Config(instance, kbatch)) == name


def test_serial_instances_compile_and_stay_out_of_ordinary_searches():
    key = Int4Key(63, 96, "bf16", 32, zero_points=True)
    serial = [each for each in catalog.instances(key).values() if each.only_for_invariance]
    assert not set(serial) & set(catalog.competitors(key, H100))
    for tallest in {each.block_n: each for each in serial}.values():
        assert tallest.cubin(key, H100)[:4] == b"\x7fELF"


def results_by_order(key, configs, device, m):
    """A large bias, which the first products cancel, makes the rounding of every partial sum show in 16 bits."""
    dense = key.dense() if key.op == "grouped" else key
    (w, values), x = random_weights(dense, device), torch.randn(1, key.k, device=device).half().mul(64).repeat(m, 1)
    bias, found = -(x[0].float() @ values.T).half(), collections.defaultdict(set)
    for config in configs:
        if key.op == "grouped":
            stack, counts = PackedWeight.of(torch.stack([w.data] * 2), dense), torch.tensor([3, m - 3], device=device)
            y = grouped_gemm(x, stack, counts, bias=bias.repeat(2, 1), config=config)
        else:
            y = int4_gemm(x, w, bias, config=config)
        assert_product(y, x, values, bias)
        found[order(key, config)] |= {bytes(row.numpy()) for row in y.cpu()}
    return found


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize("key", [Int4Key(130, 1472, group_size=64), GroupedKey(70, 1472, group_size=64, experts=2)])
def test_one_order_gives_one_result_and_another_gives_another(key):
    names = (CLUSTER, DEEP, SERIAL) if key.op == "int4" else (CLUSTER, SERIAL)
    found = results_by_order(key, [Config(name, kbatch) for name in names for kbatch in (2, 3)], "cpu", m=11)
    assert {name: len(rows) for name, rows in found.items()} == {"wgmma-6+6": 1, "wgmma-4+4+4": 1}
    assert found["wgmma-6+6"] != found["wgmma-4+4+4"]


@pytest.mark.gpu
def test_every_config_of_an_order_gives_the_same_bits():
    key, device = Int4Key(700, 2880, group_size=64), devices.describe(torch.device("cuda:0"))
    every = (Config(name, kbatch) for name in catalog.instances(key) for kbatch in (1, 2, 5))
    configs = [each for each in every if order(key, each) and not catalog.why_not(each, key, device)]
    configs = [each for each in configs if each.instance.startswith(("hopper", "ampere"))]
    with catalog.compile_pool() as pool:
        list(pool.map(lambda each: catalog.instances(key)[each.instance].compile(key, device), configs))
    assert {len(rows) for rows in results_by_order(key, configs, "cuda:0", m=300).values()} == {1}
