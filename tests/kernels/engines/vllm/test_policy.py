from dataclasses import replace

import pytest

from gemmtune.kernels.engines.vllm.policy import Deployment, Matchup
from tests.samples import A100, H100, H200, MI300

MACHETE = Matchup("linear layers", 4, "MacheteLinearKernel")
DOUBTS = [
    (Deployment(A100), MACHETE, "not been measured ahead on sm_80"),
    (Deployment(MI300), MACHETE, "not been measured ahead on gfx942"),
    (Deployment(H100), replace(MACHETE, rival="NewKernel"), "4-bit linear layers have not been measured ahead of New"),
    (Deployment(H100), Matchup("FP4 experts", 4, "MarlinExperts"), "FP4 experts have not been measured ahead"),
    (Deployment(H100, has_nvrtc=False), MACHETE, "need NVRTC"),
    (Deployment(H100, has_cuda_graphs=False), MACHETE, "without CUDA graphs"),
    (Deployment(H100, is_batch_invariant=True), MACHETE, "under VLLM_BATCH_INVARIANT"),
    (Deployment(H100, is_compiled=False), MACHETE, "without torch.compile"),
    (
        Deployment(H100),
        Matchup("linear layers", 8, "MarlinLinearKernel"),
        "8-bit linear layers have not been measured ahead",
    ),
    (Deployment(H100, linear_backend="marlin"), MACHETE, "--linear-backend asks for marlin"),
]


@pytest.mark.parametrize("deployment", [Deployment(H100), Deployment(H200), Deployment(H100, moe_backend="marlin")])
def test_hopper_needs_no_flag(deployment):
    assert deployment.why_not(MACHETE) is None


def test_a_named_moe_backend_keeps_only_the_experts():
    experts = Matchup("experts", 4, "MarlinExperts")
    assert Deployment(H100, linear_backend="marlin").why_not(experts) is None
    assert "--moe-backend asks for marlin" in Deployment(H100, moe_backend="marlin").why_not(experts)


@pytest.mark.parametrize(("deployment", "matchup", "reason"), DOUBTS)
def test_what_may_be_slower_is_left_to_vllm_unless_forced(deployment, matchup, reason):
    assert reason in deployment.why_not(matchup)
    assert replace(deployment, is_forced=True).why_not(matchup) is None
