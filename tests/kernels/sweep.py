"""Seeded random problems for any instance, with tails in M, N and K. Also a script, for memory checkers."""

import random
import sys

import torch

from gemmtune.kernels import Config, catalog, int4_gemm
from gemmtune.kernels.devices import describe
from gemmtune.kernels.int4.key import DTYPES, GROUP_SIZES, Int4Key
from gemmtune.kernels.int4.workload import random_weights
from tests.samples import assert_product


def draw(instance, seed, dtypes=DTYPES, size=3):
    """`size` is the most blocks along each axis."""
    chance = random.Random(f"{instance.name} {seed}")
    group = chance.choice(GROUP_SIZES)
    k = chance.randint(1, size * 8 * instance.block_k // abs(group)) * abs(group)
    key = Int4Key(chance.randint(1, size * instance.block_n), k, chance.choice(dtypes), group, chance.random() < 0.5)
    config = Config(instance.name, chance.randint(1, instance.kbatches[-1]))
    return key, chance.randint(1, size * instance.block_m), config


def check(key, m, config, where):
    w, values = random_weights(key, where)
    x = (torch.randn(m, key.k, device=where) + 0.5).to(w.dtype)
    bias = torch.randn(key.n, device=where).to(w.dtype) if m % 2 else None
    guarded = torch.full((m * key.n + 128,), torch.nan, dtype=w.dtype, device=where)
    y = int4_gemm(x, w, bias, out=guarded[64:-64].view(m, key.n), config=config)
    assert_product(y, x, values, bias)
    assert guarded[:64].isnan().all()
    assert guarded[-64:].isnan().all()
    assert torch.equal(int4_gemm(x, w, bias, config=config), y)


def check_all(cases, where):
    def build(case):
        catalog.instances("int4")[case[2].instance].compile(case[0], describe(where))

    with catalog.compile_pool() as pool:
        list(pool.map(build, cases))
    for case in cases:
        try:
            check(*case, where)
        except AssertionError as error:
            raise AssertionError(case) from error
    return len(cases)


def instances_of(family, where):
    return catalog.competitors(Int4Key(64, 128, group_size=32, zero_points=True), describe(where), family)


if __name__ == "__main__":
    device, stride, *families = sys.argv[1:]
    where = torch.device(device)
    cases = [draw(each, "script") for family in families for each in instances_of(family, where)[:: int(stride)]]
    print(check_all(cases, where), "cases pass")
