"""The 34 instances of gemm_b_scale that rtp-llm builds, and the KBatch values that each may take."""

from collections.abc import Mapping
from dataclasses import dataclass

from gemmtune.kernels.core.keys.ck import GROUP_SIZE, CkKey
from gemmtune.kernels.core.problem import Config

MAX_SWEPT_KBATCH = 64


@dataclass(frozen=True)
class Instance:
    id: int  # rtp-llm's, which is also the position in CK's list of January 2025
    threads: int
    block_m: int
    block_n: int
    block_k: int
    bk1: int
    wave_tile: str
    wave_map: str
    a_cluster: str
    b_cluster: str
    b_vector: int
    c_cluster: str
    c_vector: int
    pipeline: int

    @property
    def name(self) -> str:
        return f"ck{self.id}-{self.tile}-v{self.pipeline}"

    @property
    def tile(self) -> str:
        return f"{self.block_m}x{self.block_n}x{self.block_k}"

    @property
    def prefetch_stages(self) -> int:
        return {3: 2, 4: 3}[self.pipeline]

    @property
    def symbol(self) -> str:
        """The function in namespace rtp_llm that launches it."""
        return (
            f"int4_dequant_gemm_{self.threads}x{self.tile}_{self.bk1}_{self.wave_tile}_{self.wave_map}"
            f"_{self.a_cluster}_{self.b_cluster}_{self.b_vector}_{self.c_cluster}_{self.c_vector}"
            f"_intrawave_v{self.pipeline}"
        )

    @property
    def type_string(self) -> str:
        """What ckProfiler prints. It leaves out the clusters, so three pairs of instances print alike."""
        return (
            f"DeviceGemmXdlUniversal<Default, RCR> BlkSize: {self.threads}, BlkTile: {self.tile}, "
            f"WaveTile: {self.wave_tile}, WaveMap: {self.wave_map}, VmemReadVec: 8x{self.b_vector}, "
            f"BlkGemmPipelineScheduler: Intrawave, BlkGemmPipelineVersion: v{self.pipeline}, "
            f"BlkGemmPipelinePrefetchStages: {self.prefetch_stages}"
        )

    def why_not(self, key: CkKey, kbatch: int) -> str | None:
        if key.k % (kbatch * GROUP_SIZE):
            # CK does not check this. A slice finds its first scale by rounding down.
            return f"K/KBatch is not a multiple of {GROUP_SIZE}, so it would read the wrong scales"
        if key.k % (kbatch * self.block_k):
            return f"K/KBatch is not a multiple of its K tile, {self.block_k}"
        if key.k // (kbatch * self.block_k) <= self.prefetch_stages:
            return f"K/KBatch does not fill its {self.prefetch_stages + 1} pipeline steps"
        return f"N is not a multiple of {self.c_vector}" if key.n % self.c_vector else None


_LISTED = (
    Instance(0, 256, 128, 128, 128, 32, "32x32", "2x2", "16x16x1", "4x64x1", 32, "1x32x1x8", 8, 3),
    Instance(1, 256, 128, 128, 64, 32, "32x32", "2x2", "8x32x1", "2x128x1", 32, "1x32x1x8", 8, 4),
    Instance(3, 256, 128, 128, 64, 32, "32x32", "2x2", "8x32x1", "2x128x1", 16, "1x32x1x8", 8, 4),
    Instance(4, 256, 128, 128, 64, 32, "32x32", "2x2", "8x32x1", "2x128x1", 16, "1x32x1x8", 8, 3),
    Instance(5, 128, 32, 16, 128, 16, "16x16", "1x1", "8x16x1", "8x16x1", 16, "1x16x1x8", 2, 3),
    Instance(6, 64, 16, 16, 128, 16, "16x16", "1x1", "16x4x1", "8x8x1", 16, "1x16x1x4", 4, 3),
    Instance(7, 64, 16, 16, 128, 16, "16x16", "1x1", "8x8x1", "8x8x1", 16, "1x16x1x4", 4, 3),
    Instance(8, 128, 16, 32, 128, 32, "16x16", "1x1", "8x16x1", "4x32x1", 32, "1x16x1x8", 4, 3),
    Instance(9, 128, 128, 32, 128, 32, "32x32", "2x1", "16x8x1", "4x32x1", 32, "1x16x1x8", 4, 3),
    Instance(10, 128, 128, 16, 128, 16, "16x16", "4x1", "16x8x1", "8x16x1", 16, "1x16x1x8", 2, 3),
    Instance(11, 128, 64, 32, 128, 32, "32x32", "1x1", "16x8x1", "4x32x1", 32, "1x16x1x8", 4, 3),
    Instance(12, 128, 64, 16, 128, 16, "16x16", "2x1", "16x8x1", "8x16x1", 16, "1x16x1x8", 2, 3),
    Instance(13, 128, 32, 16, 128, 16, "16x16", "1x1", "16x8x1", "8x16x1", 16, "1x16x1x8", 2, 3),
    Instance(16, 128, 16, 32, 128, 32, "16x16", "1x1", "16x8x1", "4x32x1", 32, "1x16x1x8", 4, 3),
    Instance(17, 128, 16, 64, 128, 32, "16x16", "1x2", "16x8x1", "4x32x1", 32, "1x16x1x8", 4, 3),
    Instance(18, 128, 32, 64, 128, 32, "32x32", "1x1", "16x8x1", "4x32x1", 32, "1x16x1x8", 8, 3),
    Instance(19, 128, 16, 128, 128, 32, "16x16", "1x4", "16x8x1", "4x32x1", 32, "1x16x1x8", 4, 3),
    Instance(20, 128, 32, 128, 128, 32, "32x32", "1x2", "16x8x1", "4x32x1", 32, "1x16x1x8", 8, 3),
    Instance(21, 256, 16, 256, 128, 32, "16x16", "1x4", "16x8x1", "4x32x1", 32, "1x16x1x16", 4, 3),
    Instance(22, 256, 32, 256, 128, 32, "32x32", "1x2", "16x16x1", "4x64x1", 32, "1x16x1x16", 8, 3),
    Instance(23, 128, 64, 32, 128, 32, "32x32", "1x1", "16x8x1", "4x32x1", 32, "1x16x1x8", 4, 4),
    Instance(24, 128, 64, 16, 128, 16, "16x16", "2x1", "16x8x1", "8x16x1", 16, "1x16x1x8", 2, 4),
    Instance(25, 128, 32, 16, 128, 16, "16x16", "1x1", "16x8x1", "8x16x1", 16, "1x16x1x8", 2, 4),
    Instance(26, 64, 16, 16, 128, 16, "16x16", "1x1", "16x4x1", "8x8x1", 16, "1x16x1x4", 4, 4),
    Instance(28, 128, 16, 32, 128, 32, "16x16", "1x1", "16x8x1", "4x32x1", 32, "1x16x1x8", 4, 4),
    Instance(29, 128, 16, 64, 128, 32, "16x16", "1x2", "16x8x1", "4x32x1", 32, "1x16x1x8", 4, 4),
    Instance(30, 128, 32, 64, 128, 32, "32x32", "1x1", "16x8x1", "4x32x1", 32, "1x16x1x8", 8, 4),
    Instance(31, 128, 16, 128, 128, 32, "16x16", "1x4", "16x8x1", "4x32x1", 32, "1x16x1x8", 4, 4),
    Instance(32, 128, 32, 128, 128, 32, "32x32", "1x2", "16x8x1", "4x32x1", 32, "1x16x1x8", 8, 4),
    Instance(33, 256, 16, 256, 128, 32, "16x16", "1x4", "16x8x1", "4x32x1", 32, "1x16x1x16", 4, 4),
    Instance(34, 256, 32, 256, 128, 32, "32x32", "1x2", "16x16x1", "4x64x1", 32, "1x16x1x16", 8, 4),
    Instance(35, 256, 128, 128, 64, 32, "32x32", "2x2", "8x32x1", "2x128x1", 32, "1x32x1x8", 8, 3),
    Instance(36, 256, 128, 128, 64, 32, "32x32", "4x1", "8x32x1", "2x128x1", 32, "1x32x1x8", 8, 3),
    Instance(37, 256, 16, 64, 256, 32, "16x16", "1x1", "32x8x1", "8x32x1", 32, "1x16x1x8", 8, 3),
)
BY_ID: Mapping[int, Instance] = {each.id: each for each in _LISTED}
BY_NAME: Mapping[str, Instance] = {each.name: each for each in _LISTED}

FALLBACK = Config(BY_ID[36].name)  # What rtp-llm runs for a problem that its own table lacks.


def kbatches(key: CkKey) -> list[int]:
    """The values to sweep: those that some instance may take. Empty if none can run this shape."""
    values = range(1, MAX_SWEPT_KBATCH + 1)
    return [kbatch for kbatch in values if any(not each.why_not(key, kbatch) for each in _LISTED)]
