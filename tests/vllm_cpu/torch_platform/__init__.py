"""vLLM's CPU platform with plain torch in place of its C++ library, which the CUDA wheel lacks."""


def detect():
    return "torch_platform.platform.TorchPlatform"
