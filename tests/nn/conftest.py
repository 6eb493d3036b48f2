import pytest
import torch

from univfast import _C


@pytest.fixture(params=["cpu", *["cuda"] * bool(_C.cuda and torch.cuda.device_count())])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
