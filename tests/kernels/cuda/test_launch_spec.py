import ctypes
import pickle

import pytest
import torch

from gemmtune.kernels import Config, int4_gemm
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.cuda import compiler, driver, launcher
from gemmtune.kernels.cuda.launch_spec import SCRATCH, Argument, Int64, Pointer, TensorMap
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.formats.int4.format import Int4Key
from tests.samples import H100, KEY, SMALL, assert_product, random_weights


class Inner(ctypes.Structure):
    _fields_ = (("values", ctypes.c_void_p), ("rows", ctypes.c_int))


class Outer(ctypes.Structure):
    _fields_ = (("flag", ctypes.c_int), ("x", Inner), ("stride", ctypes.c_int64), ("scratch", ctypes.c_void_p))


def test_an_argument_is_packed_as_c_packs_it():
    argument = Argument.of({"flag": -1, "x": {"values": Pointer(1), "rows": 7}, "stride": Int64(1 << 40), "s": SCRATCH})
    assert argument.pack([10, 20, 30], encode=None) == bytes(Outer(-1, Inner(20, 7), 1 << 40, 30))
    assert [field.name for field in argument.fields] == ["flag", "x.values", "x.rows", "stride", "s"]


def test_a_tensor_map_lies_on_64_bytes():
    argument = Argument.of({"m": 1, "x": TensorMap(0, 8, 256, 256, 3), "n": 2})
    assert (argument.size, [field.offset for field in argument.fields]) == (256, [0, 64, 192])


@pytest.mark.skipif(compiler.version() is None, reason="needs NVRTC")
def test_a_launch_is_a_value_that_needs_no_gpu():
    x = torch.empty(20, KEY.k, dtype=torch.float16, device="meta")
    spec = catalog.instances(KEY)[SMALL.instance].launch_spec(Problem(KEY, 20), 2, [x], H100)
    assert pickle.loads(pickle.dumps(spec)) == spec
    assert spec.grid == (4, KEY.n // 64, 2, 0)


def test_a_cluster_is_no_larger_than_the_driver_allows(emulated, monkeypatch):
    specs, follow = [], launcher.launcher
    monkeypatch.setattr(driver, "max_cluster", lambda *kernel: 3)
    monkeypatch.setattr(launcher, "launcher", lambda spec, index: specs.append(spec) or follow(spec, index))
    (w, values), x = random_weights(Int4Key(64, 2048), torch.device("cpu")), torch.randn(3, 2048).half()
    assert_product(int4_gemm(x, w, config=Config("hopper-8x64x128-w1x2-s8", 8)), x, values)
    assert [spec.grid.cluster for spec in specs] == [3]
