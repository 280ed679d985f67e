import dataclasses
import hashlib
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from gemmtune.kernels import pack_int4, quantize_int4


@st.composite
def unpacked(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    n, group = draw(st.integers(1, 150)), draw(st.sampled_from([32, 64, 128, None]))
    groups = draw(st.integers(1, 9)) if group else 1
    k = groups * group if group else draw(st.integers(1, 400))
    scales = torch.randn(n, groups).to(draw(st.sampled_from([torch.float16, torch.bfloat16])))
    zeros = torch.randint(16, (n, groups)) if draw(st.booleans()) else None
    return torch.randint(16, (n, k), dtype=torch.uint8), scales, zeros


@given(unpacked())
def test_packing_keeps_every_value(parts):
    q, scales, zeros = parts
    group = q.shape[1] // scales.shape[1]
    centre = 8 if zeros is None else zeros.repeat_interleave(group, 1)
    expected = (q.float() - centre) * scales.float().repeat_interleave(group, 1)
    assert torch.equal(pack_int4(q, scales, zeros).dequantize(torch.float32), expected)


@given(unpacked(), st.data())
def test_bytes_lie_where_the_layout_says(parts, data):
    q, scales, zeros = parts
    w = pack_int4(q, scales, zeros)
    n, k = (data.draw(st.integers(0, size - 1)) for size in q.shape)
    tile, row, depth, groups = w.data[n // 64, k // 128], n % 64, k % 128, w.key.tile_groups
    thread = row // 2 * 4 + depth % 8 // 2
    word = depth // 64 * 512 + thread * 4 + depth % 64 // 16
    nibble = depth % 2 * 4 + depth % 16 // 8 * 2 + row % 2
    assert tile[:4096].view(torch.int32)[word] >> 4 * nibble & 15 == q[n, k]
    place, group = depth * groups // 128 * 64 + row, k * scales.shape[1] // q.shape[1]
    assert tile[4096 : 4096 + groups * 128].view(scales.dtype)[place] == scales[n, group]
    assert zeros is None or tile[4096 + groups * 128 + place] == zeros[n, group]


def test_the_layout_that_users_have_stored_does_not_change():
    count = torch.arange(70 * 192).reshape(70, 192)
    w = pack_int4(count * 7 % 251 % 16, (count[:, :3] % 97 / 64).half(), count[:, :3] % 13)
    assert hashlib.sha256(w.data.numpy().tobytes()).hexdigest()[:16] == "96e379a9c0c9321a"


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("group_size", [32, 64, 128, -1])
def test_quantizing_moves_a_weight_by_at_most_half_a_step(group_size, zero_points):
    weight = (torch.randn(40, 256) + 0.5).half()
    weight[0] = 0
    groups = weight.float().reshape(40, -1, 256 if group_size == -1 else group_size)
    step = (groups.amax(2) - groups.amin(2).clamp(max=0)) / 15 if zero_points else groups.abs().amax(2) / 7
    moved = quantize_int4(weight, group_size, zero_points=zero_points).dequantize(torch.float32) - weight
    assert (moved.reshape(groups.shape).abs().amax(2) <= step * 0.52).all()


Q, SCALES = torch.zeros(4, 256, dtype=torch.uint8), torch.ones(4, 2).half()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((Q + 16, SCALES), "q must hold integers from 0 to 15"),
        ((Q.to(torch.int8) - 1, SCALES), "q must hold integers"),
        ((Q[0], SCALES), "q must be a matrix"),
        ((Q, SCALES.T), r"scales must be \[N, K / group size\]"),
        ((Q, SCALES.float()), "float16 or bfloat16"),
        ((Q, SCALES.repeat(1, 8)), "group size must be 32, 64, 128 or -1"),
        ((Q, SCALES * torch.nan), "NaN"),
        ((Q, SCALES * 60000), "overflow fp16"),
        ((Q, SCALES.to("meta")), "scales is on the meta device"),
        ((Q, SCALES, SCALES / 2), "zeros must hold integers"),
        ((Q, SCALES, Q), "zeros must have the shape of scales"),
    ],
)
def test_bad_parts_are_refused_by_name(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        pack_int4(*arguments)


def test_a_group_that_does_not_divide_k_names_one_that_does():
    with pytest.raises(ValueError, match="K=7392 is not a multiple of group size 128; use group size 32"):
        quantize_int4(torch.zeros(2, 7392).half())


def test_data_of_another_shape_cannot_pose_as_packed_weights():
    with pytest.raises(ValueError, match="not the packed form"):
        dataclasses.replace(pack_int4(Q, SCALES), k=512)


@pytest.mark.gpu
def test_parts_on_different_devices_are_refused():
    with pytest.raises(ValueError, match="q is on cpu but scales is on cuda:0"):
        pack_int4(Q, SCALES.cuda())


class PeakMemory(TorchDispatchMode):
    """Of the tensors that are made while it is active."""

    def __init__(self, *given):
        super().__init__()
        self.given, self.live, self.peak = {each.untyped_storage() for each in given}, weakref.WeakSet(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.untyped_storage() not in self.given:
            self.live.add(result.untyped_storage())
            self.peak = max(self.peak, sum(each.nbytes() for each in self.live))
        return result


@pytest.mark.parametrize("shape", [(4096, 2048), (16, 512, 1024)])
def test_quantising_takes_extra_memory_under_twice_the_packed_weight(shape):
    weight = torch.randn(shape).half()
    with PeakMemory(weight) as memory:
        w = quantize_int4(weight, zero_points=True)
    assert w.data.nbytes < memory.peak < 2 * w.data.nbytes
