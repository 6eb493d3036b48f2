"""One training step of a top-k sparse autoencoder, with torch.topk and with univfast's."""

import argparse
import copy
import timeit

import torch
import torch.nn.functional as F
from torch import nn

import univfast as uf


class SparseAutoencoder(nn.Module):
    def __init__(self, width, latents, k):
        super().__init__()
        self.encoder = nn.Linear(width, latents)
        self.decoder = nn.Parameter(F.normalize(self.encoder.weight.detach()))
        self.k = k

    def forward(self, x, topk):
        best = topk(self.encoder(x), self.k, sorted=False)
        weights = best.values.relu()
        return F.embedding_bag(best.indices, self.decoder, per_sample_weights=weights, mode="sum")


def train(model, batch, topk):
    """Returns the first step's loss and gradients, and the seconds that a later step takes."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)

    def step():
        optimizer.zero_grad()
        loss = F.mse_loss(model(batch, topk), batch)
        loss.backward()
        optimizer.step()
        return [loss.detach(), *(parameter.grad for parameter in model.parameters())]

    return step(), min(timeit.repeat(step, number=1, repeat=5))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch", type=int, default=1024)
parser.add_argument("--width", type=int, default=384)
parser.add_argument("--latents", type=int, default=12_288)
parser.add_argument("-k", type=int, default=64)
sizes = parser.parse_args()

torch.manual_seed(0)
model = SparseAutoencoder(sizes.width, sizes.latents, sizes.k)
batch = torch.randn(sizes.batch, sizes.width)  # in place of a network's activations
with torch.no_grad():  # Of two latents that tie for the last place, torch may take either.
    last, next_best = model.encoder(batch).topk(sizes.k + 1).values[:, -2:].T
batch = batch[last > next_best]

expected, before = train(copy.deepcopy(model), batch, torch.topk)
actual, after = train(model, batch, uf.ops.topk)  # the one change

torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-8)
print(f"torch {before * 1e3:.0f} ms, univfast {after * 1e3:.0f} ms: {before / after:.2f}x")
print("The loss and the gradients are equal.")
