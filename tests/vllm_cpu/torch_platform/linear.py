"""What stands for vLLM's own kernel: it dequantises once, and shares no code with gemmtune."""

import torch
from vllm.model_executor.kernels.linear import MPLinearKernel


def unpack(words, bits):
    return (words[..., None] >> torch.arange(0, 32, bits) & (1 << bits) - 1).flatten(1)


class TorchLinearKernel(MPLinearKernel):
    @classmethod
    def get_min_capability(cls):
        return -1

    @classmethod
    def can_implement(cls, config):
        return True, None

    def process_weights_after_loading(self, layer):
        config, bits = self.config, self.config.weight_type.size_bits
        words, scales = (getattr(layer, name) for name in (self.w_q_name, self.w_s_name))
        words, scales = (each.data.T if each.output_dim else each.data for each in (words, scales))
        codes = unpack(words, bits)
        group = torch.arange(codes.shape[1]) * scales.shape[1] // codes.shape[1]
        if getattr(config, "has_g_idx", False):
            group = getattr(layer, self.w_gidx_name).data.long()
        zeros = config.weight_type.bias
        if config.zero_points:
            zeros = unpack(getattr(layer, self.w_zp_name).data.T, bits).T[:, group]
        layer.dequantised = torch.nn.Parameter((codes - zeros) * scales[:, group], requires_grad=False)

    def apply_weights(self, layer, x, bias=None):
        return torch.nn.functional.linear(x, layer.dequantised, bias)
