"""These tests download nothing. Each runs on a CPU too, so that only the GPU's own faults are left to find there."""

import pytest
import torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)
