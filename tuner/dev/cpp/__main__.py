"""Times the exported library beside `int4_gemm` on the device, and beside a bare launch on the host."""

import ctypes
import functools
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from ctypes import c_void_p
from pathlib import Path
from typing import Any

import torch

from gemmtune.kernels import Int4Weight, int4_gemm
from gemmtune.kernels.core.problem import Problem
from gemmtune.kernels.cuda import devices, driver
from gemmtune.kernels.dispatch import catalog
from gemmtune.kernels.formats.int4.format import Int4Key
from gemmtune.reports import export
from gemmtune.tuner.dev.cpp.library import Format, Library, Weights, Workspace, cmake, cuda_root
from gemmtune.tuner.measure import timer
from gemmtune.tuner.measure.bench import HOST_CALLS, ROUNDS, SAMPLE_LENGTH
from gemmtune.tuner.measure.workloads.dense import random_weights

SHAPES = {
    "tuned": ((29696, 8192), (8192, 29696), (10240, 8192), (8192, 8192)),
    "untuned": ((1536, 6144), (7168, 2048), (5120, 13824), (27648, 5120)),
}
MS = (1, 16, 32, 48, 64, 80, 96, 112, 128, 256, 1024, 4096)
MAX_HOST_M = 128  # Longer kernels would only make the benchmark wait.


class Benchmark:
    def __init__(self, folder: Path, device: torch.device) -> None:
        export(folder, format="cpp-lib", table="shipped", dtype="fp16")
        cmake(folder, folder / "build", BUILD_SHARED_LIBS="ON")
        library, host = folder / "build" / "libgemmtune.so", folder / "host.so"
        compiler = "g++", "-std=c++17", "-O2", "-fPIC", "-shared", f"-I{folder}/include", f"-I{cuda_root()}/include"
        subprocess.run([*compiler, Path(__file__).with_name("host.cpp"), library, "-o", host], check=True)
        self._library, self._host, self._device = Library(library), ctypes.CDLL(str(host)), device
        self._host.time_library.restype = self._host.time_driver.restype = ctypes.c_double

    def cells(self, key: Int4Key) -> Iterator[tuple[float, list[float]]]:
        """For each M, the library's kernel time over Python's, and the host's times for it and for a bare launch."""
        clock, (w, _) = timer.for_device(self._device), random_weights(key, self._device)
        most_calls = clock.calls_for(Problem(key, 1)) * SAMPLE_LENGTH
        copies = [w.data.clone() for _ in range(timer.copies_needed(clock, key.weight_bytes(), most_calls))]
        workspace = w.data.new_empty(self._library.workspace_bytes(key, MS[-1]))
        for m in MS:
            x, out = (torch.randn(m, side, device=self._device).half() for side in (key.k, key.n))
            turns = [data for data, _ in timer.turns(copies, clock.calls_for(Problem(key, m)) * SAMPLE_LENGTH)]
            library = [functools.partial(self._library.gemm, key, (x, data, None, out), workspace) for data in turns]
            python = [functools.partial(int4_gemm, x, Int4Weight.of(data, key), out=out) for data in turns]
            library[0](), python[0]()
            ours, pythons = map(statistics.median, timer.interleave(clock, [library, python], 2 * ROUNDS))
            yield ours / pythons, self._host_times(key, (x, w.data, None, out), workspace) if m <= MAX_HOST_M else []

    def _host_times(self, key: Int4Key, operands: tuple[Any, ...], workspace: torch.Tensor) -> list[float]:
        (x, w, _, out), index, stream = operands, self._device.index, torch.cuda.current_stream().cuda_stream
        config, _ = self._library.find_config(key, len(x))
        instance: Any = catalog.instances(key)[config.instance]
        spec = instance.launch_spec(Problem(key, len(x)), config.kbatch, operands, devices.describe(self._device))
        addresses = [x.data_ptr(), w.data_ptr(), 0, out.data_ptr(), workspace.data_ptr()]
        launch = driver.launch_config(spec.grid[:2], spec.threads, spec.shared_bytes, spec.grid.cluster, stream)
        bare = (
            *(ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx, c_void_p(launch.getPtr())),
            c_void_p(int(driver.load(spec.cubin, spec.entry, spec.shared_bytes, index))),
            spec.argument.pack(addresses, functools.partial(driver.tensor_map, index)),
        )
        call = (
            *(c_void_p(addresses[0]), Weights(addresses[1], Format.of(key)), c_void_p(addresses[3])),
            *(len(x), key.n, key.k, Workspace(addresses[4], workspace.nbytes), c_void_p(stream)),
        )
        ours, drivers = [], []
        for _ in range(ROUNDS):
            ours.append(_on_an_idle_gpu(self._host.time_library, call))
            drivers.append(_on_an_idle_gpu(self._host.time_driver, bare))
        return [statistics.median(ours), statistics.median(drivers)]


def _on_an_idle_gpu(time: Callable[..., float], arguments: tuple[Any, ...]) -> float:
    torch.cuda.synchronize()
    if (time_us := time(HOST_CALLS, *arguments)) < 0:
        raise RuntimeError("a launch failed")
    return time_us


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(Path(folder), devices.find_device("cuda"))
        for name, shapes in SHAPES.items():
            cells = [cell for n, k in shapes for cell in benchmark.cells(Int4Key(n, k))]
            ratios, hosts = [ratio for ratio, _ in cells], [times for _, times in cells if times]
            extra, bare = [ours - bare for ours, bare in hosts], statistics.median(bare for _, bare in hosts)
            print(f"On {name} shapes, with the worst cell in brackets")
            print(f"  Kernel time over Python's: {statistics.geometric_mean(ratios):.3f} ({max(ratios):.3f})")
            print(f"  Host time beyond a bare {bare:.2f} us: {statistics.median(extra):+.2f} ({max(extra):+.2f})")


if __name__ == "__main__":
    main()
