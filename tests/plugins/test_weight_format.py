import pytest
import torch

from gemmtune.db import best_config
from gemmtune.kernels import Config, load_table
from gemmtune.kernels.core.keys import registry
from gemmtune.kernels.core.keys.grouped import GroupedKey
from gemmtune.kernels.cuda import compiler
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.formats.packed import packing
from gemmtune.kernels.formats.packed.weight import PackedWeight
from gemmtune.kernels.ops.dense.gemm import dense_gemm
from gemmtune.tuner import tune
from tests.kernels import sweep
from tests.plugins.odd4 import Odd4Key
from tests.samples import H100, assert_product

CUDA_CONFIGS = [Config("hopper-16x64x128-w1x2-s8", 2), Config("ampere-16x128x128-w2-s4", 2)]


@pytest.fixture(autouse=True)
def _registered(_own_registry):
    registry.register(Odd4Key)


@pytest.mark.slow
def test_it_is_tuned_and_dispatched(tmp_path, device, bound):
    db, table = tmp_path / "tuning.db", tmp_path / "table.json"
    tune([(64, 256)], op="odd4", m=[4], trials=3, device=device, db=db, output=table)
    load_table(table)
    q, scales, x = torch.randint(16, (64, 256)), torch.rand(64, 2).half(), torch.randn(4, 256).half()
    w = PackedWeight.of(*packing.pack("odd4", q, scales, None)).to(device)
    bound.clear()
    assert_product(dense_gemm(x.to(device), w).cpu(), x, (2 * q - 15) * scales.float().repeat_interleave(128, 1))
    best = best_config(4, 64, 256, op="odd4", db=db)
    assert bound == [Config(best.instance, best.kbatch)]


@pytest.mark.parametrize("config", CUDA_CONFIGS, ids=str)
def test_both_main_loops_take_its_decoder_for_dense_and_grouped_calls(config, emulated):
    for key in (Odd4Key(70, 384), GroupedKey.of(Odd4Key(70, 384, "bf16"), experts=3)):
        sweep.check(key, 11, config, torch.device("cpu"))


@pytest.mark.skipif(compiler.version() is None, reason="needs NVRTC")
@pytest.mark.parametrize("config", CUDA_CONFIGS, ids=str)
def test_its_kernels_compile(config):
    key = Odd4Key(64, 256)
    assert catalog.instances(key)[config.instance].cubin(key, H100).startswith(b"\x7fELF")
