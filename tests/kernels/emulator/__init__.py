"""Runs the CUDA kernels' own source on the CPU, compiled by g++ against stand-ins for the three headers of PTX.

It checks indexing, scheduling, barriers and the packing of arguments. It says nothing of speed, of the PTX itself or
of races between blocks; the tests marked `gpu` do.
"""

import ctypes
import struct
import subprocess
import tempfile
from pathlib import Path

import torch

from gemmtune.kernels.core.problem import Device
from gemmtune.kernels.cuda import compiler, devices, driver, launcher

HERE = Path(__file__).parent
DEVICE = Device("emulated", "sm_90", 5)  # So few SMs give small problems several waves.
GXX = (
    "g++",
    "-std=c++17",
    "-fPIC",
    "-U_FORTIFY_SOURCE",
    "-fno-strict-aliasing",
    "-Wno-psabi",
    "-fno-gnu-unique",
    f"-I{HERE}",
)
ENTRY = """
extern "C" {
char memory[1];
const char* launch(const void* bytes, u64 size, u32 x, u32 y, int threads, int shared, int cluster) {
  if (size != sizeof(Arguments)) return "the argument has the wrong size";
  static Arguments args;
  __builtin_memcpy((void*)&args, bytes, sizeof args);
  return machine::run([](const void* at) { KERNEL(*(const Arguments*)at); }, &args, {x, y}, threads, shared, cluster);
}
}
"""


class Emulator:
    def __init__(self, folder):
        self._folder = folder
        subprocess.run([*GXX, "-O2", "-shared", HERE / "machine.cpp", "-o", folder / "machine.so"], check=True)

    def install(self, monkeypatch):
        """Makes the CPU pass for an sm_90 GPU."""
        monkeypatch.setattr(devices, "describe", lambda device: DEVICE)
        monkeypatch.setattr(compiler, "build", self._build)
        monkeypatch.setattr(driver, "max_cluster", lambda *kernel: 8)
        monkeypatch.setattr(launcher, "launcher", _launcher)

    def _build(self, source, instance_header, arch):
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        entry = ENTRY.replace("KERNEL", "gemm" if source.path.stem == "main_loop" else f"gemmtune_{source.path.stem}")
        for name, text in {**compiler.sources(source), compiler.INSTANCE_HEADER: instance_header}.items():
            if not (HERE / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_text(text + entry * (name == source.path.name))
        inputs = ["-x", "c++", folder / source.path.name, "-x", "none", self._folder / "machine.so"]
        subprocess.run([*GXX, f"-I{folder}", "-O1", "-shared", *inputs, "-o", folder / "kernel.so"], check=True)
        return bytes(folder / "kernel.so")


def _launcher(spec, index):
    """It knows nothing but the LaunchSpec."""
    entry, grid = ctypes.CDLL(spec.cubin.decode()).launch, spec.grid
    entry.restype = ctypes.c_char_p

    def launch(*operands):
        scratch = torch.empty(grid.scratch_bytes, dtype=torch.uint8)
        addresses = [0 if each is None else each.data_ptr() for each in (*operands, scratch)]
        argument = spec.argument.pack(addresses, lambda address, rows, *rest: struct.pack("5q", rows, address, *rest))
        size = ctypes.c_uint64(len(argument))
        fault = entry(argument, size, grid.x, grid.y, spec.threads, spec.shared_bytes, grid.cluster)
        assert fault is None, fault

    return launch
