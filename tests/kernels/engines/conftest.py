from tests.vllm_environment import vllm_environment

__all__ = ["vllm_environment"]
