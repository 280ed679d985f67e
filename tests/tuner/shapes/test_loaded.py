import pytest
import torch

from gemmtune.kernels import Int4Linear
from gemmtune.kernels.core.errors import InputError
from gemmtune.tuner import tune


def test_a_model_is_tuned_where_its_layers_are(device, tmp_path):
    model = torch.nn.Sequential(Int4Linear(128, 64, group_size=32, device=device), torch.nn.ReLU())
    (entry,) = tune(model, m=1, trials=2, db=tmp_path / "gemmtune.db")
    assert entry.key == model[0].weight.key
    assert entry.environment.device.arch.startswith("sm_") == (device.type == "cuda")


def test_a_model_needs_packed_layers_and_no_further_description():
    with pytest.raises(InputError, match="has no packed layer; use from_pretrained"):
        tune(torch.nn.Linear(128, 64))
    with pytest.raises(InputError, match="leave out group_size"):
        tune(Int4Linear(128, 64), group_size=32)
