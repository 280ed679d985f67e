import pytest
import torch

from gemmtune.kernels.core.errors import InputError
from gemmtune.kernels.cuda import devices

TOO_OLD = (
    "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver by downloading "
    "and installing a new version.\nAlternatively, install another PyTorch."
)


def test_a_driver_that_is_too_old_gets_one_line_with_the_way_out(monkeypatch):
    def init():
        raise RuntimeError(TOO_OLD)

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", init)
    with pytest.raises(InputError, match=r"\A[^\n]*too old \(found version 12040\)[^\n]*needs 580[^\n]*cpu\Z"):
        devices.find_device("cuda:0")
