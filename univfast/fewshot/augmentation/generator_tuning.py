"""Fit a generator to single images through its batch norms alone, many images at a time."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from univfast.common.checks import check_integer, check_positive, check_shape, check_values
from univfast.common.modules import BatchNorm
from univfast.features.backbones.storage import StoredModule
from univfast.training import Training, train

_LATENT_NOISE, _PERCEPTUAL_WEIGHT, _PRIOR_WEIGHT, _PRIOR_DRAWS = 0.05, 0.1, 0.1, 10
_SAMPLE_DROPOUT, _SAMPLE_NOISE, _SAMPLE_LIMIT = 0.5, 0.2, 0.4


class GeneratorTuner(StoredModule):
    """Gives each image a latent vector, and its own scales and shifts in a copy of `generator`.

    Args:
        generator: From `[B, latent_dim]` to images in [-1, 1], of any size.
        perceptual: From such images to a tensor or a list or dict of them, to be matched too.
        rate: Adam's, for scales and shifts. A norm without any gets them.
        also: Rates for further parameters or submodules, by name: a class embedding, or the
            linear maps of a conditional batch norm.
        batch_size: Images fitted at once, independently, under `torch.vmap`. At 1 it is not used.
    """

    def __init__(
        self,
        generator: nn.Module,
        latent_dim: int,
        *,
        perceptual: nn.Module | None = None,
        steps: int = 500,
        rate: float = 5e-4,
        latent_rate: float = 0.01,
        also: Mapping[str, float] | None = None,
        batch_size: int = 32,
    ) -> None:
        super().__init__()
        self.generator = _frozen_copy(generator)
        self.perceptual = None if perceptual is None else _frozen_copy(perceptual)
        self.latent_dim = check_integer("latent_dim", latent_dim, 1)
        self.steps = check_integer("steps", steps, 0)
        self.rate = check_positive("rate", rate)
        self.latent_rate = check_positive("latent_rate", latent_rate)
        self.also = {name: check_positive(name, own) for name, own in (also or {}).items()}
        self.batch_size = check_integer("batch_size", batch_size, 1)
        self.rates = self._choose_parameters()
        try:
            example = self.generator(next(self.generator.parameters()).new_zeros(1, latent_dim))
        except RuntimeError as error:
            raise ValueError(
                f"the generator fails on latents [1, {latent_dim}]: {error}"
            ) from error
        check_shape("the generator's output", example, 1, "C", "H", "W")
        self.output_shape = example.shape[1:]

    def settings(self) -> dict[str, Any]:
        names = ["generator", "latent_dim", "perceptual", "steps"]
        names += ["rate", "latent_rate", "also", "batch_size"]
        return {name: getattr(self, name) for name in names}

    @torch.inference_mode(False)  # MetaIRNet tunes while it predicts.
    def tune(self, images: Tensor) -> "TunedGenerators":
        """Fit one batch of images `[B, C, H, W]` in [0, 1], drawing from torch's generator."""
        check_shape("images", images, "B", "C", "H", "W")
        check_values("images", images, -1e-3, 1 + 1e-3)
        tuned = TunedGenerators(self.eval(), len(images))
        targets = _resized(2 * images.detach().to(tuned.latents) - 1, self.output_shape[1:])
        with torch.no_grad():
            percepts = self._perceive(targets)

        def loss(rows: Tensor) -> Tensor:
            latents = tuned.latents[rows]
            latents = latents + _LATENT_NOISE * torch.randn_like(latents)
            made = tuned(latents[:, None], rows)[:, 0].expand(-1, targets.shape[1], -1, -1)
            pairs = zip(self._perceive(made), percepts, strict=True)
            perceptual = sum(F.mse_loss(own, wanted[rows]) for own, wanted in pairs)
            draws = torch.randn(len(rows), _PRIOR_DRAWS, self.latent_dim, device=latents.device)
            distances = (draws - latents[:, None]).square().sum(2)
            prior = (distances.mean(1) + distances.amin(1)).mean()
            mean = F.l1_loss(made, targets[rows]) + _PERCEPTUAL_WEIGHT * perceptual
            # As a sum over images, each one's gradient is what it would be alone.
            return len(images) * (mean + _PRIOR_WEIGHT * prior)

        training = Training(
            epochs=self.steps,
            batch_size=len(images),
            learning_rate=1.0,  # `rates` scales it.
            weight_decay=0.0,
            optimizer="adam",
            schedule="constant",
            seed=int(torch.randint(2**31, ())),
            device=tuned.latents.device,
            progress=False,
        )
        rates: dict[Any, float] = dict(zip(tuned.own, self.rates.values(), strict=True))
        rates[tuned.latents] = self.latent_rate
        train(tuned, (torch.arange(len(images)),), loss, training, name="generator", rates=rates)
        return tuned

    @torch.no_grad()
    def variations(self, images: Tensor, count: int) -> Tensor:
        """`[B, count, C, h, w]` in [0, 1], at the generator's size, for any number of images."""
        batches = images.tensor_split(math.ceil(len(images) / self.batch_size))
        return torch.cat([self.tune(batch).sample(count) for batch in batches])

    def _choose_parameters(self) -> dict[str, float]:
        chosen: dict[nn.Parameter, float] = {}
        for norm in self.generator.modules():
            if isinstance(norm, BatchNorm):
                if not norm.affine:
                    like = next(self.generator.parameters())
                    norm.weight = nn.Parameter(like.new_ones(norm.num_features), False)
                    norm.bias = nn.Parameter(like.new_zeros(norm.num_features), False)
                    norm.affine = True
                chosen |= dict.fromkeys(norm.parameters(recurse=False), self.rate)
        named = dict(self.generator.named_parameters())
        for part, rate in self.also.items():
            if not (found := [p for n, p in named.items() if f"{n}.".startswith(f"{part}.")]):
                raise ValueError(f"also names {part!r}, where the generator has no parameters")
            chosen |= dict.fromkeys(found, rate)
        if not chosen:
            raise ValueError("the generator has no batch norm: name what to tune in `also`")
        return {name: chosen[parameter] for name, parameter in named.items() if parameter in chosen}

    def _perceive(self, images: Tensor) -> list[Tensor]:
        outputs = [] if self.perceptual is None else self.perceptual(images)
        if isinstance(outputs, Tensor):
            return [outputs]
        return list(outputs.values() if isinstance(outputs, Mapping) else outputs)


class TunedGenerators(nn.Module):
    """One generator for each of `count` images. They share all but the tuned parameters."""

    def __init__(self, tuner: GeneratorTuner, count: int) -> None:
        super().__init__()
        self._shared, self.names = (tuner.generator,), list(tuner.rates)  # Not a part to train.
        starts = [tuner.generator.get_parameter(name) for name in self.names]
        self.own = nn.ParameterList(start.expand(count, *start.shape).clone() for start in starts)
        self.latents = nn.Parameter(starts[0].new_zeros(count, tuner.latent_dim))

    def forward(self, latents: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """Images `[rows, n, C, h, w]` in [-1, 1], from latents `[rows, n, latent_dim]`."""

        def generate(own: list[Tensor], latents: Tensor) -> Tensor:
            return functional_call(*self._shared, dict(zip(self.names, own, strict=True)), latents)

        own = [parameter[rows] for parameter in self.own]
        if len(latents) == 1:
            return generate([parameter[0] for parameter in own], latents[0])[None]
        return torch.vmap(generate, randomness="different")(own, latents)

    @torch.no_grad()
    def sample(self, count: int) -> Tensor:
        """`count` images in [0, 1] from around each fitted latent vector."""
        latents = self.latents[:, None].expand(-1, check_integer("count", count, 1), -1)
        latents = latents * (torch.rand_like(latents) >= _SAMPLE_DROPOUT)
        latents = latents + _SAMPLE_NOISE * torch.randn_like(latents)
        return (self(latents.clamp(-_SAMPLE_LIMIT, _SAMPLE_LIMIT)).clamp(-1, 1) + 1) / 2


def _frozen_copy(module: nn.Module) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected an nn.Module, got {type(module).__name__}")
    # Spectral and weight norm leave their last result on a layer, and deepcopy refuses it.
    results = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, results).eval().requires_grad_(False)


def _resized(images: Tensor, size: torch.Size) -> Tensor:
    return F.interpolate(images, size, mode="bilinear", antialias=True)
