"""Seeded random problems for any instance of any operation, with tails in M, N and K, checked against float64.

Also a script, for memory checkers.
"""

import random
import sys
from dataclasses import replace

import torch

from gemmtune.kernels import Config, batched_gemm, grouped_gemm, int4x4_gemm, pack_int4x4
from gemmtune.kernels.core.errors import CompileError
from gemmtune.kernels.core.keys.batched import BatchedKey
from gemmtune.kernels.core.keys.grouped import GroupedKey, format_groups, largest_sizes
from gemmtune.kernels.core.keys.int4x4 import Int4x4Key
from gemmtune.kernels.core.keys.registry import KEY_TYPES
from gemmtune.kernels.core.problem import DTYPES
from gemmtune.kernels.core.weight_format import GROUP_SIZES
from gemmtune.kernels.cuda import devices, launcher
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.dispatch.call import call
from gemmtune.kernels.formats.fp8 import rows as fp8
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.formats.tensors import TORCH_DTYPES
from gemmtune.kernels.ops.dense.gemm import dense_gemm
from gemmtune.kernels.ops.moe.projection import PROJECTION, Role, project
from gemmtune.kernels.ops.moe.routes import route
from gemmtune.tuner.measure.reference import FP8_SUMS_EPS
from gemmtune.tuner.measure.workloads.moe import gated_and_bound
from tests.samples import GEMMS, assert_product, product_and_bound, random_weights

WIDEST = {
    "int4": {"group_size": 32, "zero_points": True},
    "int8": {"group_size": 32},
    "mxfp4": {},
    "nvfp4": {},
    "int4-fp8": {"group_size": 32, "zero_points": True, "activations": "fp8"},
    "mxfp4-fp8": {"activations": "fp8"},
    "grouped": {"group_size": 32, "zero_points": True, "experts": 70},
    "grouped-int8": {"group_size": 32, "bits": 8, "experts": 70},
    "grouped-mxfp4": {"weights": "mxfp4", "experts": 70},
    "grouped-nvfp4": {"weights": "nvfp4", "experts": 70},
    "grouped-plain": {"bits": 16, "experts": 70},
    "moe": {"group_size": 32, "zero_points": True, "experts": 70},
    "moe-interleaved": {"group_size": 32, "zero_points": True, "experts": 70, "interleaved": True},
    "moe-down": {"group_size": 32, "zero_points": True, "experts": 70, "projection": "down"},
    "moe-int8": {"group_size": 32, "bits": 8, "experts": 70},
    "moe-nvfp4": {"weights": "nvfp4", "experts": 70},
    "moe-mxfp4-fp8": {"weights": "mxfp4", "experts": 70, "activations": "fp8"},
    "moe-down-fp8": {"group_size": 32, "experts": 70, "projection": "down", "activations": "fp8"},
    "moe-plain": {"bits": 16, "experts": 70},
    "batched": {},
    "int4x4": {},
}
OPS = tuple(WIDEST)


def widest_key(op):
    return KEY_TYPES[op.partition("-")[0]](128, 128, **WIDEST[op])


def instances_of(op, family, device):
    """Those that can run whatever `draw` makes for them."""
    return catalog.competitors(widest_key(op), devices.describe(device), family)


def draw(op, instance, seed, size=3):
    """`size` is the most blocks along M and N. Even seeds give stacked experts, and odd ones a list of groups."""
    chance = random.Random(f"{op} {instance.name} {seed}")
    dtype, group, zero_points = chance.choice(DTYPES), chance.choice(GROUP_SIZES), chance.random() < 0.5
    weights = WIDEST[op].get("weights", "")
    group = widest_key(op).group_size if "fp4" in op else group
    block_m, block_n, block_k = (instance.params.get(f"block_{side}", 64) for side in "mnk")
    unit = 1 if op in ("grouped-plain", "moe-plain", "batched") else 2 if op == "int4x4" else abs(group)

    def shape():
        k = chance.randint(1, size * 8 * block_k // unit) * unit
        return chance.randint(1, size * block_n), k + (group == -1 and unit == 1 and k in GROUP_SIZES)

    if op.startswith("grouped"):
        fields = dtype, group, zero_points and op == "grouped", widest_key(op).bits
        shapes = [shape() for _ in range(chance.randint(1, 4))]
        if seed % 2:
            key = GroupedKey(*largest_sizes(shapes), *fields, groups=format_groups(shapes), weights=weights)
        else:
            key = GroupedKey(*shapes[0], *fields, experts=chance.choice([1, 3, 8, 30, 31, 70]), weights=weights)
    elif op.startswith("moe"):
        (n, k), widest = shape(), widest_key(op)
        n += -n % (1 if widest.activation == "none" else 2 if widest.interleaved else 128)
        layer = {
            "experts": chance.choice([1, 3, 31]),
            "top_k": chance.randint(1, 3),
            "zero_points": zero_points and widest.zero_points,
        }
        if widest.activation != "none":
            layer["activation"] = chance.choice(["silu", "swigluoai"])
        key = replace(widest, n=n, k=k, dtype=dtype, group_size=group, **layer)
    elif op == "batched":
        key = BatchedKey(*shape(), dtype, chance.randint(1, 4), bool(seed & 1), bool(seed & 2))
    elif op == "int4x4":
        key = Int4x4Key(*shape())
    else:
        name, _, activations = op.partition("-")
        key = KEY_TYPES[name](*shape(), dtype, group, zero_points and name == "int4", activations=activations)
    config = Config(instance.name, chance.randint(1, instance.kbatches[-1]))
    return key, chance.randint(1, size * block_m), config


class Inputs:
    """Tensors that lie in wider ones full of NaN, so that reading or writing outside them shows."""

    def __init__(self, key, m, device):
        self.chance, self.device, self._frames = random.Random(f"{key} {m}"), device, []
        self.dtype = TORCH_DTYPES[key.dtype] if key.op != "int4x4" else torch.int32

    def values(self, *shape):
        margin = self.chance.choice([0, 3, 8 + -shape[-1] % 8])
        frame = torch.full((*shape[:-1], shape[-1] + margin), torch.nan, dtype=self.dtype, device=self.device)
        return frame[..., : shape[-1]].normal_(0.5)

    def maybe(self, *shape):
        return self.values(*shape) if self.chance.random() < 0.5 else None

    def out(self, *shape, margin=0):
        poison, count = torch.nan if self.dtype.is_floating_point else -(2**31), torch.Size(shape[:-1]).numel()
        frame = torch.full((count * (shape[-1] + margin) + 128,), poison, dtype=self.dtype, device=self.device)
        out = frame[64:-64].view(*shape[:-1], shape[-1] + margin)[..., : shape[-1]]
        self._frames.append((frame, frame.clone(), out, poison))
        return out

    def assert_nothing_else_was_written(self):
        for frame, before, out, poison in self._frames:
            out.fill_(poison)
            torch.testing.assert_close(frame, before, equal_nan=True, rtol=0, atol=0)


def check_packed(key, m, config, make):
    (w, values), x, bias = random_weights(key, make.device), make.values(m, key.k), make.maybe(key.n)
    gemm, options = GEMMS.get(key.op, dense_gemm), {"activations": "fp8"} if key.activations else {}
    y = gemm(x, w, bias, out=make.out(m, key.n), config=config, **options)
    if key.activations:
        assert_product(y, fp8.rounded(x), values, bias, FP8_SUMS_EPS)
    else:
        assert_product(y, x, values, bias)
    assert torch.equal(gemm(x, w, bias, config=config, **options), y)


def grouped_weights(key, make, *shape):
    if key.bits == 16:
        w = make.values(*shape)
        return w, w
    own = key.dense(shape[-2:])
    ws, values = zip(*(random_weights(own, make.device) for _ in range(torch.Size(shape[:-2]).numel())), strict=True)
    data = torch.stack([w.data for w in ws]).view(*shape[:-2], *ws[0].data.shape)
    return PackedWeight.of(data, own), torch.stack(values).view(shape)


def added(*tensors):
    return sum((each.double() for each in tensors if each is not None), torch.zeros((), dtype=torch.float64))


def check_listed(key, m, config, make):
    shapes = make.chance.sample(key.shapes, len(key.shapes))
    edges = sorted(make.chance.choice([0, make.chance.randint(0, m)]) for _ in shapes[1:])
    sizes = [(b - a, n, k) for a, b, (n, k) in zip([0, *edges], [*edges, m], shapes, strict=True)]
    ws, values = zip(*(grouped_weights(key, make, n, k) for _, n, k in sizes), strict=True)
    xs, outs = [make.values(m, k) for m, _, k in sizes], [make.out(m, n, margin=2) for m, n, _ in sizes]
    biases, residuals = [make.maybe(n) for _, n, _ in sizes], [make.maybe(m, n) for m, n, _ in sizes]
    ys = grouped_gemm(xs, ws, bias=biases, residual=residuals, out=outs, config=config)
    again = grouped_gemm(xs, ws, bias=biases, residual=residuals, config=config)
    for y, x, value, bias, residual, twin in zip(ys, xs, values, biases, residuals, again, strict=True):
        assert_product(y, x, value, added(bias, residual))
        assert torch.equal(y, twin)


def check_stacked(key, m, config, make):
    (w, values), x, experts = grouped_weights(key, make, key.experts, key.n, key.k), make.values(m, key.k), key.experts
    busy = make.chance.choices(range(experts), k=4)
    owners = sorted(make.chance.choices(busy, k=make.chance.choice([m, m, m // 2])))  # Some rows may be left over.
    counts = torch.tensor([owners.count(e) for e in range(experts)], device=make.device)
    counts = counts.to(make.chance.choice([torch.int32, torch.int64]))
    bias, residual = make.maybe(experts, key.n), make.maybe(m, key.n)
    y = grouped_gemm(x, w, counts, bias=bias, residual=residual, out=make.out(m, key.n, margin=2), config=config)
    for e in set(owners):
        rows = slice(owners.index(e), owners.index(e) + owners.count(e))
        extras = None if bias is None else bias[e], None if residual is None else residual[rows]
        assert_product(y[rows], x[rows], values[e], added(*extras))
    assert torch.equal(y[len(owners) :], (torch.zeros_like(y) if residual is None else residual)[len(owners) :])
    assert torch.equal(grouped_gemm(x, w, counts, bias=bias, residual=residual, config=config), y)


def check_routed(key, m, config, make):
    """Most picks go to one expert, which so fills whole blocks. Some are no expert's."""
    (w, values), rows = grouped_weights(key, make, key.experts, key.n, key.k), m * key.top_k
    busy = make.chance.choices(range(key.experts), k=3)
    ids = torch.tensor(make.chance.choices([*busy, -1], [6, 1, 1, 1], k=rows), device=make.device).view(m, -1)
    routes, is_up = route(ids, torch.rand(ids.shape, device=make.device), None, key.experts), key.projection == "up"
    x, bias = make.values(m if is_up else rows, key.k), make.maybe(key.experts, key.n)
    role, out = Role(*(getattr(key, name) for name in Role._fields)), make.out(rows, key.out_features)
    x.mul_(0.25)  # or the activation could overflow
    form = key.dense() if key.format else None, role
    (y,) = call(PROJECTION, (x, w.data, bias, *routes), form, config, (out,))
    assert torch.equal(project(x, w, bias, routes, role, config), y)
    experts, inputs = ids.flatten()[routes.slots], fp8.rounded(x) if key.activations else x
    inputs, y = (inputs[routes.tokens], y) if is_up else (inputs, y[routes.slots])
    assert not y[experts < 0].any()
    for e in set(busy):
        own, eps = experts == e, FP8_SUMS_EPS if key.activations else None
        expected, bound = product_and_bound(inputs[own], values[e], None if bias is None else bias[e], y.dtype, eps)
        if key.activation != "none":
            expected, bound = gated_and_bound(expected, bound, key, y.dtype)
        factors = 1 if is_up else routes.weights[own, None]
        assert ((y[own] - expected * factors).abs() <= bound * factors + 1e-7).all()


def check_batched(key, m, config, make):
    def stack(rows, columns, is_transposed):
        step = make.chance.choice([0, 1, 2])
        whole = make.values(2 * key.batch, *((columns, rows) if is_transposed else (rows, columns)))
        part = whole[::step][: key.batch] if step else whole[:1].expand(key.batch, -1, -1)
        return part.mT if is_transposed else part

    a, b = stack(m, key.k, key.transpose_a), stack(key.k, key.n, key.transpose_b)
    y = batched_gemm(a, b, out=make.out(key.batch, m, key.n), config=config)
    for own, x, w in zip(y, a, b, strict=True):
        assert_product(own, x, w.T)
    assert torch.equal(batched_gemm(a, b, config=config), y)


def check_int4x4(key, m, config, make):
    a, b = (torch.randint(-8, 8, (rows, key.k), device=make.device) for rows in (m, key.n))
    y = int4x4_gemm(pack_int4x4(a), pack_int4x4(b), out=make.out(m, key.n), config=config)
    assert torch.equal(y.double(), a.double() @ b.double().T)


def check(key, m, config, device):
    make = Inputs(key, m, device)
    if key.op == "grouped":
        (check_listed if key.groups else check_stacked)(key, m, config, make)
    else:
        {"moe": check_routed, "batched": check_batched, "int4x4": check_int4x4}.get(key.op, check_packed)(
            key, m, config, make
        )
    make.assert_nothing_else_was_written()


def check_all(cases, device):
    """Goes on after a wrong result, so that one run names every case that has one."""
    target, wrong = devices.describe(device), {}
    with catalog.compile_pool() as pool:
        builds = [pool.submit(catalog.instances(key)[config.instance].compile, key, target) for key, _, config in cases]
        for case, build in zip(cases, builds, strict=True):
            try:
                build.result()
                check(*case, device)
            except (AssertionError, CompileError) as error:
                wrong[case] = error
            except Exception as error:  # After a fault, a GPU runs nothing more.
                pool.shutdown(cancel_futures=True)
                raise AssertionError([*wrong, case]) from error
    if wrong:
        lines = (f"{case} {error}" for case, error in wrong.items())
        raise AssertionError("\n".join(lines)) from next(iter(wrong.values()))
    return len(cases)


def cuda_cases(op, device, stride=1, seeds=1, size=3):
    """The seeds run on from one instance to the next, so that a sample of few has every form."""
    families = [
        name for name in ("hopper", "ampere") if name in catalog.families(widest_key(op), devices.describe(device))
    ]
    sample = [each for family in families for each in instances_of(op, family, device)[::stride]]
    return [draw(op, each, index * seeds + seed, size) for index, each in enumerate(sample) for seed in range(seeds)]


def special_cases(op, device, stride=1):
    """Of the CUDA instances that `cuda_cases` leaves out: those for batch invariance, and the cublas family."""
    key, target = widest_key(op), devices.describe(device)
    special = (each for each in catalog.instances(key).values() if each.only_for_invariance or each.family == "cublas")
    able = [each for each in special if not catalog.why_not(each.configs[0], key, target)]
    return [draw(op, each, seed) for seed, each in enumerate(able[::-stride])]


if __name__ == "__main__":
    launcher.SHARED_SCRATCH_BYTES = 0  # so that each call's scratch has its own bounds
    device, stride, ops = torch.device(sys.argv[1]), int(sys.argv[2]), sys.argv[3:] or OPS
    cases = [case for op in ops for kind in (cuda_cases, special_cases) for case in kind(op, device, stride)]
    print(check_all(cases, device), "cases pass")
