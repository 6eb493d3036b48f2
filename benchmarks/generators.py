"""MetaIRNet's tuning of a generator's batch norms, against a loop over the images."""

import copy
from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness import Case
from univfast.fewshot import GeneratorTuner

LATENT, STEPS, IMAGES, PEER_IMAGES = 100, 5, 32, 4
WIDTHS = [(64, 32, 16), (256, 128, 64, 32), (256, 128, 64, 32, 16)]  # 32, 64 and 128 pixels


def dcgan(widths: tuple[int, ...]) -> nn.Module:
    layers = [nn.Unflatten(1, (LATENT, 1, 1)), nn.ConvTranspose2d(LATENT, widths[0], 4)]
    for inputs, outputs in pairwise((*widths, 3)):
        layers += [nn.BatchNorm2d(inputs), nn.ReLU(), nn.ConvTranspose2d(inputs, outputs, 4, 2, 1)]
    return nn.Sequential(*layers, nn.Tanh()).to(memory_format=torch.channels_last)


def tune_one_by_one(generator: nn.Module, images: Tensor) -> None:
    for image in images:
        own = copy.deepcopy(generator).eval().requires_grad_(False)
        norms = nn.ModuleList(m for m in own.modules() if isinstance(m, nn.BatchNorm2d))
        latent = image.new_zeros(1, LATENT, requires_grad=True)
        groups = [{"params": norms.requires_grad_().parameters()}, {"params": latent, "lr": 0.01}]
        optimizer = torch.optim.Adam(groups, 5e-4, fused=True)
        for _ in range(STEPS):
            noisy = latent + 0.05 * torch.randn_like(latent)
            gaps = (torch.randn(10, LATENT, device=image.device) - noisy).square().sum(1)
            (F.l1_loss(own(noisy)[0], 2 * image - 1) + 0.1 * (gaps.mean() + gaps.min())).backward()
            optimizer.step()
            optimizer.zero_grad()


def generator_tuning(device: torch.device) -> Iterator[Case]:
    for widths in WIDTHS:
        generator, side = dcgan(widths).to(device), 4 << len(widths)
        images = torch.rand(IMAGES, 3, side, side, device=device)
        tuner = GeneratorTuner(generator, LATENT, steps=STEPS)
        yield Case(
            f"{IMAGES} images of {side} px, {STEPS} steps",
            lambda: tuner.tune(images),
            {"torch": lambda: tune_one_by_one(generator, images[:PEER_IMAGES])},
            images.nbytes,
            peer_share=PEER_IMAGES / IMAGES,
        )
