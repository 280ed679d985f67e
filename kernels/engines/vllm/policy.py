"""When our kernels may take the place of vLLM's. This module does not import vLLM."""

from dataclasses import dataclass
from typing import Literal

from gemmtune.kernels.core.problem import Device

Kind = Literal[
    "linear layers",
    "gated linear layers",
    "FP4 linear layers",
    "W4A8 linear layers",
    "experts",
    "FP4 experts",
    "act-order experts",
    "parallel experts",
]


@dataclass(frozen=True)
class Matchup:
    """A sort of layer, and what vLLM would run it with."""

    kind: Kind
    bits: int
    rival: str  # the name of vLLM's class


# Where the benchmarks of docs/performance.md show us ahead, for each architecture.
AHEAD = {
    "sm_90": {
        Matchup("linear layers", 4, "MacheteLinearKernel"),
        Matchup("linear layers", 4, "MarlinLinearKernel"),
        Matchup("linear layers", 8, "MacheteLinearKernel"),
        Matchup("gated linear layers", 4, "SiluAndMul"),
        Matchup("gated linear layers", 8, "SiluAndMul"),
        Matchup("experts", 4, "MarlinExperts"),
    }
}


@dataclass(frozen=True)
class Deployment:
    device: Device
    has_nvrtc: bool = True
    has_cuda_graphs: bool = True
    is_compiled: bool = True
    is_batch_invariant: bool = False
    linear_backend: str = "auto"
    moe_backend: str = "auto"
    is_forced: bool = False

    def why_not(self, matchup: Matchup) -> str | None:
        doubt = None if self.is_forced else self._doubt(matchup)
        return doubt and f"{doubt}; GEMMTUNE_FORCE=1 overrides this"

    def _doubt(self, matchup: Matchup) -> str | None:
        """Why ours, though right, may be slower or unwanted."""
        is_linear = matchup.kind.endswith("linear layers")
        flag, backend = ("--linear-backend", self.linear_backend) if is_linear else ("--moe-backend", self.moe_backend)
        if backend != "auto":
            return f"{flag} asks for {backend}"
        if self.is_batch_invariant:
            return "it has not been measured ahead under VLLM_BATCH_INVARIANT"
        if self.device.arch not in AHEAD:
            return f"it has not been measured ahead on {self.device.arch}"
        if matchup not in AHEAD[self.device.arch]:
            return f"its {matchup.bits}-bit {matchup.kind} have not been measured ahead of {matchup.rival}"
        if not self.has_nvrtc:
            return "its fast kernels need NVRTC, which is not installed"
        if not self.has_cuda_graphs:
            return "it has not been measured ahead without CUDA graphs"
        if not self.is_compiled:
            return "it has not been measured ahead without torch.compile"
        return None
