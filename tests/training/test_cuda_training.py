"""The training loop on a GPU."""

from dataclasses import replace

import pytest
import torch
from test_training_loop import QUIET, assert_same_weights, noisy_problem, problem
from torch.utils.data import TensorDataset

from univfast.training import train


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("workers", [None, 0, 2])
def test_it_learns_what_the_cpu_does_and_returns_the_model(card, optimizer, workers):
    models = []
    for device in "cpu", card:
        model, tensors, loss = problem()
        data = tensors if workers is None else TensorDataset(*tensors)
        own = {"optimizer": optimizer, "workers": workers or 0, "precision": "float32"}
        train(model, data, loss, replace(QUIET, device=device, **own))
        models.append(model.state_dict())
    torch.testing.assert_close(*models, atol=1e-3, rtol=1e-3)


def test_it_learns_in_the_precision_that_suits_the_card(card):
    model, data, loss = problem()
    history = train(model, data, loss, replace(QUIET, epochs=20, device=card, precision="auto"))
    assert history.losses[-1] < history.losses[0] / 10


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_an_interrupted_run_resumes_to_the_same_bits(tmp_path, card, optimizer):
    def run(scores, **settings):
        model, data, loss = noisy_problem()
        training = replace(QUIET, optimizer=optimizer, device=card, **settings)
        train(model, data, loss, training, validate=iter(scores).__next__)
        return model

    with pytest.raises(StopIteration):
        run([1, 2], checkpoints=tmp_path)
    assert_same_weights(run([4, 3], checkpoints=tmp_path), run([1, 2, 4, 3]))
