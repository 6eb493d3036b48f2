import copy
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import TensorDataset

from univfast.training import Training, train
from univfast.training.settings import seeded

QUIET = Training(epochs=4, batch_size=7, learning_rate=0.05, device="cpu", progress=False)


def problem(*middle):
    with seeded(1):
        model = nn.Sequential(nn.Linear(3, 8), *middle, nn.Tanh(), nn.Linear(8, 1))
        x = torch.randn(29, 3)
    return model, (x, x.sum(1, keepdim=True)), lambda x, y: F.mse_loss(model(x), y)


def noisy_problem():
    return problem(nn.BatchNorm1d(8), nn.Dropout(0.2))


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_it_finds_the_least_squares_solution():
    with seeded(0):
        x, y, model = torch.randn(50, 4), torch.randn(50, 1), nn.Linear(4, 1, bias=False)
    training = replace(QUIET, epochs=200, batch_size=50, weight_decay=0)
    train(model, (x, y), lambda x, y: F.mse_loss(model(x), y), training)
    expected = torch.linalg.lstsq(x, y).solution.T
    torch.testing.assert_close(model.weight.detach(), expected, atol=1e-3, rtol=0)


def test_steps_equal_torchs_own_sgd_and_cosine_schedule():
    model, (x, y), loss = problem()
    plain = copy.deepcopy(model)
    train(model, (x, y), loss, replace(QUIET, batch_size=len(x)))
    optimizer = torch.optim.SGD(plain.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, QUIET.epochs)
    for _ in range(QUIET.epochs):
        optimizer.zero_grad()
        F.mse_loss(plain(x), y).backward()
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@given(st.integers(1, 40), st.integers(1, 12))
def test_an_epoch_shows_every_item_once_in_even_batches(items, batch_size):
    model, seen = nn.Linear(1, 1), []

    def loss(rows):
        seen.append(rows.tolist())
        return model.weight.sum()

    train(model, (torch.arange(items),), loss, replace(QUIET, epochs=1, batch_size=batch_size))
    assert sorted(row for rows in seen for row in rows) == list(range(items))
    assert max(map(len, seen)) <= min(batch_size, min(map(len, seen)) + 1)


@given(st.integers(2, 20), st.integers(2, 4))
def test_no_item_is_alone_under_batch_norm(items, batch_size):
    norm, sizes = nn.BatchNorm1d(1), []

    def loss(rows):
        sizes.append(len(rows))
        return norm(rows).sum()

    train(norm, (torch.randn(items, 1),), loss, replace(QUIET, epochs=1, batch_size=batch_size))
    assert 2 <= min(sizes) <= max(sizes) <= max(batch_size, 3)


def test_arrays_in_place_of_tensors_are_named():
    with pytest.raises(TypeError, match="got a tuple that holds ndarray"):
        train(nn.Linear(1, 1), (torch.ones(4, 1), torch.ones(4).numpy()), F.mse_loss, QUIET)


@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
@pytest.mark.parametrize("as_data", [tuple, lambda tensors: TensorDataset(*tensors)])
def test_an_interrupted_run_resumes_to_the_same_bits(tmp_path, optimizer, as_data):
    training = replace(QUIET, optimizer=optimizer)
    whole, data, loss = noisy_problem()
    history = train(whole, as_data(data), loss, training)

    training, steps = replace(training, checkpoints=tmp_path), iter(range(12))
    model, _, loss = noisy_problem()

    def interrupted(*batch):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return loss(*batch)

    with pytest.raises(KeyboardInterrupt):
        train(model, as_data(data), interrupted, training)
    model, _, loss = noisy_problem()
    steps = iter(range(15))  # Only the last two epochs are left, and the pass for the statistics.
    assert train(model, as_data(data), interrupted, training) == history
    assert_same_weights(model, whole)


def test_another_runs_checkpoint_is_refused_and_kept(tmp_path):
    model, (x, y), loss = problem()
    training = replace(QUIET, checkpoints=tmp_path)
    train(model, (x, y), loss, training)
    [path] = tmp_path.iterdir()
    content = path.read_bytes()
    with pytest.raises(ValueError, match="other learning_rate, data"):
        train(model, (x, -y), loss, replace(training, learning_rate=0.1))
    with pytest.raises(ValueError, match="other margin"):
        train(model, (x, y), loss, training, depends_on={"margin": 0.2})
    assert path.read_bytes() == content
    path.write_bytes(content[:-1])
    with pytest.raises(ValueError, match="damaged"):
        train(model, (x, y), loss, training)


def test_rates_scale_and_freeze_parts():
    one_step = replace(QUIET, epochs=1, batch_size=99)
    start, full, (model, data, loss) = problem()[0], problem(), problem()
    train(*full, one_step)
    train(model, data, loss, one_step, rates={model[0]: 0.1, model[0].bias: 0})
    moved, fully = (net[0].weight - start[0].weight for net in (model, full[0]))
    torch.testing.assert_close(moved, 0.1 * fully)
    assert torch.equal(model[0].bias, start[0].bias)
    assert model[0].bias.requires_grad


def test_checkpoints_that_a_killed_run_left_half_written_do_not_pile_up(tmp_path):
    old, recent = tmp_path / ".old.univfast-tmp", tmp_path / ".recent.univfast-tmp"
    old.touch(), recent.touch(), os.utime(old, (0, 0))
    train(*problem(), replace(QUIET, checkpoints=tmp_path))
    assert sorted(tmp_path.iterdir()) == [recent, tmp_path / "training.safetensors"]


def test_parts_in_eval_mode_keep_their_statistics():
    model, data, loss = noisy_problem()
    train(model, data, loss, QUIET, in_eval_mode=[model[1]])
    assert not model[1].running_mean.any()
    assert not model.training


@given(st.integers(1, 3), st.sampled_from([0.01, 0.1, None]), st.booleans())
def test_statistics_are_those_of_the_weights_in_use(epochs, momentum, validated):
    model, (x, y), loss = problem(nn.Dropout(), norm := nn.BatchNorm1d(8, momentum=momentum))

    def check():
        expected = torch.var_mean(model[0](x).detach(), dim=0)
        torch.testing.assert_close((norm.running_var, norm.running_mean), expected)
        return 0

    training = replace(QUIET, epochs=epochs, batch_size=len(x))
    train(model, (x, y), loss, training, validate=check if validated else None)
    check()
    assert norm.momentum == momentum


def test_statistics_that_the_training_does_not_move_are_not_recomputed():
    model, data, loss = problem(still := nn.BatchNorm1d(8, momentum=0), nn.BatchNorm1d(8))
    unused = nn.BatchNorm1d(8)
    unused.running_mean.fill_(3)
    train(nn.ModuleList([model, unused]), data, loss, QUIET)
    assert not still.running_mean.any()
    assert (unused.running_mean == 3).all()


@pytest.mark.parametrize(("steps", "share"), [(3, 0.9**3), (29, 0)])
def test_pretrained_statistics_outlast_a_few_steps(steps, share):
    pretrained, fresh = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    pretrained.running_mean.fill_(5)
    x = torch.randn(6, 3, generator=torch.manual_seed(0))
    training = replace(QUIET, epochs=steps, batch_size=len(x))
    train(
        nn.ModuleList([pretrained, fresh]),
        (x,),
        lambda x: (pretrained(x) + fresh(x)).mean(),
        training,
    )
    torch.testing.assert_close(pretrained.running_mean, share * 5 + (1 - share) * x.mean(0))
    torch.testing.assert_close(fresh.running_mean, x.mean(0))


def test_a_loss_may_take_gradients_of_its_own():
    model, (x, _), _ = noisy_problem()

    def penalty(x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_())[0], x, create_graph=True)
        return slope.square().sum()

    losses = train(model, (x,), penalty, QUIET).losses
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("first", [1, torch.nan])
def test_the_best_validated_weights_are_kept(first):
    model, data, loss = problem()
    scores, copies = iter([first, 3, 3, 2]), []

    def validate():
        copies.append(copy.deepcopy(model))
        return next(scores)

    assert train(model, data, loss, QUIET, validate=validate).scores[1:] == [3, 3, 2]
    assert_same_weights(model, copies[1])


def test_the_callers_random_state_is_left_alone():
    before = torch.get_rng_state()
    train(*noisy_problem(), QUIET)
    assert torch.equal(torch.get_rng_state(), before)


def test_progress_goes_to_standard_error(capsys):
    train(*problem(), replace(QUIET, progress=True), name="generic")
    out, err = capsys.readouterr()
    assert not out
    assert "generic: epoch 4 of 4, loss" in err


def test_bad_input_is_named():
    model, (x, y), loss = problem()
    with pytest.raises(ValueError, match=r"\[29, 28\] rows"):
        train(model, (x, y[1:]), loss, QUIET)
    with pytest.raises(ValueError, match="got 0 items"):
        train(model, (x[:0], y[:0]), loss, QUIET)
    with pytest.raises(TypeError, match="tuple of tensors"):
        train(model, x, loss, QUIET)
    with pytest.raises(FloatingPointError, match="nan in epoch 1"):
        train(model, (x, y * torch.nan), loss, QUIET)
    with pytest.raises(ValueError, match="frozen"):
        train(model, (x, y), loss, QUIET, rates={model: 0})
    with pytest.raises(ValueError, match="optimizer must be"):
        Training(optimizer="lion")


def test_two_processes_under_torchrun_learn_what_one_does(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([*command, *loopback, __file__, tmp_path], env=environment, check=True)
    model, data, loss = problem()
    train(model, data, loss, QUIET)
    for rank in range(2):
        torch.testing.assert_close(load_file(tmp_path / f"{rank}"), model.state_dict())
        mean = load_file(tmp_path / f"{rank}-norm")["running_mean"]
        torch.testing.assert_close(mean, data[0][:28].mean(0))  # Of both processes' rows.


if __name__ == "__main__":
    shared = problem()
    train(*shared, replace(QUIET, checkpoints=sys.argv[1]))
    save_file(shared[0].state_dict(), f"{sys.argv[1]}/{os.environ['RANK']}")
    norm, rows = nn.BatchNorm1d(3), shared[1][0][:28]
    train(norm, (rows,), lambda x: norm(x).square().mean(), replace(QUIET, batch_size=14))
    save_file(norm.state_dict(), f"{sys.argv[1]}/{os.environ['RANK']}-norm")
