"""Values and checks that many tests share."""

import os
import subprocess
import sys
from pathlib import Path

import torch

from gemmtune.kernels import Int4Weight, Int8Weight, int4_gemm, int8_gemm
from gemmtune.kernels.core.problem import Config, Device, Environment
from gemmtune.kernels.core.table import Entry, Row, Timing
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.tuner.measure.workloads import dense

ROOT = Path(__file__).parent.parent
H100 = Device("NVIDIA H100 80GB HBM3", "sm_90", 132)
H200 = Device("NVIDIA H200", "sm_90", 132)
A100 = Device("NVIDIA A100-SXM4-80GB", "sm_80", 108)
L4 = Device("NVIDIA L4", "sm_89", 58)
MI300 = Device("AMD Instinct MI300X", "gfx942", 304)
KEY = Int4Key(8192, 8192)
SMALL, LARGE = Config("hopper-16x64x128-w1x4-s16", 2), Config("hopper-128x128x128-w2x1-s5", 1)
GEMMS = {"int4": int4_gemm, "int8": int8_gemm}


def random_weights(key, device):
    """Of the class that the format's public function takes, and their values."""
    w, values = dense.random_weights(key, device)
    return {"int4": Int4Weight, "int8": Int8Weight}.get(key.op, type(w)).of(w.data, key), values


def environment(device=H100, driver="580"):
    return Environment(device, driver, "NVRTC 13.0", "2.11.0")


def entry(key=KEY, device=H100, small=SMALL, large=LARGE):
    """A measured row up to M=16, and an unmeasured one above."""
    rows = (Row(1, 16, small, "abc", Timing(16, 14.5, 14.4, 14.6, 15.0, 13.0)), Row(17, None, large, "abc"))
    return Entry(environment(device), key, rows)


def product_and_bound(x, values, bias, dtype, eps=None):
    x, values = x.double(), values.double()
    expected = x @ values.T + (0 if bias is None else bias.double())
    walk = (x.square() @ values.square().T).sqrt()
    return expected, (eps or torch.finfo(dtype).eps) * (expected.abs() + 4 * walk) + 1e-7


def assert_product(y, x, values, bias=None, eps=None):
    """Every element of y lies within rounding of the float64 product."""
    expected, bound = product_and_bound(x, values, bias, y.dtype, eps)
    assert y.shape == expected.shape
    assert ((y.double() - expected).abs() <= bound).all()


def python(*arguments, cwd=ROOT, **variables):
    """Runs a fresh interpreter, and returns what it printed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
