"""Two processes under DistributedDataParallel get the gradients of one that sees both batches."""

import datetime
import sys

import pytest
import torch
import torch.distributed as distributed
import torch.distributed.nn  # Imported after the group is made, it keeps that alive past the exit.
from every_layer import LAYERS, make_inputs, make_layer

PROCESSES = 2


class EveryLayer(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleDict({name: make_layer(name, device) for name in LAYERS})
        self.gains = torch.nn.Parameter(torch.ones(len(LAYERS), device=device))

    def forward(self, seed):
        torch.manual_seed(seed)
        loss = 0
        for (name, layer), gain in zip(self.layers.items(), self.gains, strict=True):
            lead, *others = make_inputs(name, gain.device)
            loss = loss + layer(lead * gain, *others).sin().sum()
        return loss


def train(rank, device, folder):
    distributed.init_process_group(
        "gloo",
        store=distributed.FileStore(str(folder / "store"), PROCESSES),
        rank=rank,
        world_size=PROCESSES,
        timeout=datetime.timedelta(minutes=2),
    )
    network = torch.nn.parallel.DistributedDataParallel(EveryLayer(device))
    for _ in range(2):  # a second step fails if the first left a parameter unused
        network.zero_grad()
        network(rank).backward()
    torch.save([parameter.grad for parameter in network.parameters()], folder / f"{rank}.pt")
    del network
    distributed.destroy_process_group()


@pytest.mark.skipif(not distributed.is_available(), reason="needs torch.distributed")
def test_gradients_are_averaged(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.multiprocessing.spawn(train, (device, tmp_path), PROCESSES)
    network = EveryLayer(device)
    (sum(map(network, range(PROCESSES))) / PROCESSES).backward()
    expected = [parameter.grad for parameter in network.parameters()]
    for rank in range(PROCESSES):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)
