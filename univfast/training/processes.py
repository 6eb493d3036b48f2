"""The processes that share each batch under torchrun."""

import atexit
import os
from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


@dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    count: int = 1

    @classmethod
    def join(cls, device: torch.device) -> Self:
        """Use the caller's process group, or else start torchrun's, which lasts until exit."""
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            dist.init_process_group(dist.get_default_backend_for_device(device))
            atexit.register(_leave)
        if not dist.is_initialized():
            return cls(device)
        return cls(device, dist.get_rank(), dist.get_world_size())

    def share(self, module: nn.Module) -> nn.Module:
        """Start every process from the first one's weights, and average their gradients."""
        if self.count == 1:
            return module
        return DistributedDataParallel(module, find_unused_parameters=True)

    def copy_buffers(self, module: nn.Module) -> None:
        """Give all the first one's running statistics, which each has just updated by itself."""
        if self.count > 1:
            for buffer in module.buffers():
                dist.broadcast(buffer, 0)

    def broadcast(self, content: bytes) -> bytes:
        """Give all the first one's bytes."""
        if self.count == 1:
            return content
        length = int(self.gather(len(content))[0])
        tensor = torch.zeros(length, dtype=torch.uint8, device=self.device)
        if self.rank == 0:
            tensor.copy_(torch.frombuffer(bytearray(content), dtype=torch.uint8))
        dist.broadcast(tensor, 0)
        return tensor.cpu().numpy().tobytes()

    def gather(self, value: float) -> list[float]:
        if self.count == 1:
            return [value]
        values = torch.zeros(self.count, dtype=torch.float64, device=self.device)
        values[self.rank] = value
        dist.all_reduce(values)
        return values.tolist()


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
