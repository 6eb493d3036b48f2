import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return torch.device(request.param)
