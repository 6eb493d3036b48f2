"""Each way of training on source problems takes its defining step."""

import copy
import os
import subprocess
import sys
from dataclasses import replace
from functools import cache

import pandas as pd
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import univfast as uf
from univfast.data import Hierarchy, load_task
from univfast.data.images.spool import Spool
from univfast.data.samples import write_sample_tasks
from univfast.features import Backbone, Embedder, Preprocessing
from univfast.training import Training
from univfast.training.images import prepare
from univfast.training.settings import seeded
from univfast.universal import MulDiPNet, SourceProblem, SourceTrainer, load
from univfast.universal import source_trainer as recipes

TINY = Preprocessing((3, 4, 4), 1.0, mean=(0.5,) * 3, std=(0.25,) * 3)
QUIET = Training(epochs=12, batch_size=32, learning_rate=0.1, device="cpu", progress=False)


def backbone():
    convolutions = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 8, 2)
    dense = nn.Flatten(), nn.Linear(8, 13), nn.BatchNorm1d(13), nn.ReLU()
    return Backbone("tiny", nn.Sequential(*convolutions, *dense), TINY)


def trainer_with(**changes):
    return SourceTrainer(backbone, replace(QUIET, **changes), pretrained=False, augmentation=None)


with seeded(0):  # Red tells three classes apart, and green two others.
    RED, GREEN = torch.arange(96) % 3, torch.arange(96) % 2
    PIXELS = 0.1 * torch.rand(96, 3, 4, 4)
PIXELS[:, :2] += torch.stack([0.4 * RED, 0.8 * GREEN], 1)[..., None, None]
INPUTS = prepare(PIXELS, TINY)
BY_RED = SourceProblem.of(PIXELS, RED)
BY_GREEN = BY_RED.relabelled(GREEN, "green")


@cache
def trained():
    return trainer_with().network(BY_RED)


def same_weights(one, other):
    return all(map(torch.equal, one.state_dict().values(), other.state_dict().values()))


def test_muldip_joins_a_network_for_each_problem_under_the_max_norm():
    joined = trainer_with().muldip([BY_RED, BY_GREEN])
    red, green = joined.networks
    assert torch.equal(red.logits(INPUTS).argmax(1), RED)
    assert torch.equal(green.logits(INPUTS).argmax(1), GREEN)
    assert same_weights(red, trained())
    blocks = [net(INPUTS) / net(INPUTS).abs().amax(1, keepdim=True) for net in (red, green)]
    torch.testing.assert_close(joined(INPUTS), torch.cat(blocks, 1))


@pytest.mark.parametrize(("norm", "block"), [("max", [0.75, -1]), ("l2", [0.6, -0.8])])
def test_no_network_drowns_another_and_silence_stays_zero(norm, block):
    def constant(scale):
        layer = nn.Linear(48, 2)
        layer.weight.data.zero_(), layer.bias.data.copy_(scale * torch.tensor([3.0, -4]))
        return Embedder(nn.Sequential(nn.Flatten(), layer), TINY)

    joined = MulDiPNet(map(constant, (1e4, 1e-4, 0)), norm)
    assert joined(INPUTS)[0].tolist() == pytest.approx([*block, *block, 0, 0])


def test_mucale_pairs_the_labels_with_their_basic_level():
    hierarchy = Hierarchy({"0": "dog", "1": "cat", "2": "dog", "dog": "animal", "cat": "animal"})
    specific, basic = trainer_with().mucale(BY_RED, hierarchy).networks
    assert (specific.classes, basic.classes) == (["0", "1", "2"], ["cat", "dog"])
    assert torch.equal(basic.logits(INPUTS).argmax(1) == 0, RED == 1)


def test_an_ensembles_networks_start_apart_even_from_one_module():
    module = copy.deepcopy(trained().embedder)
    untrained = replace(trainer_with(epochs=0), backbone=module)
    first, second = (n.embedder.network[0].weight for n in untrained.ensemble(BY_RED).networks)
    assert not torch.isclose(first, second).any()
    assert same_weights(module, trained().embedder)
    assert same_weights(replace(untrained, pretrained=True).network(BY_RED).embedder, module)


def test_fsft_renews_the_last_layer_and_slows_the_others():
    before = trained().embedder.network

    def after(alpha, epochs=1, **options):  # One step.
        trainer = trainer_with(epochs=epochs, batch_size=96)
        return trainer.fsft(trained(), BY_RED, alpha, **options).embedder.network

    start, focused, plain = after(0.1, epochs=0), after(0.1), after(1)
    assert same_weights(start[:5], before[:5])
    assert not torch.isclose(start[5].weight, before[5].weight).any()
    assert not start[6].running_mean.any()
    steps = [network[0].weight - before[0].weight for network in (focused, plain)]
    assert steps[1].abs().max() > 1e-3
    torch.testing.assert_close(steps[0], 0.1 * steps[1], atol=1e-6, rtol=1e-2)
    torch.testing.assert_close(focused[5].weight, plain[5].weight)
    assert not torch.equal(focused[5].weight, start[5].weight)
    assert same_weights(after(0)[:5], before[:5])  # FrST, with its running statistics.
    for renew in 2, ["3", "5"]:
        deeper = after(0.1, epochs=0, renew=renew)
        assert same_weights(deeper[:3], before[:3])
        assert not same_weights(deeper[3], before[3])


def test_fsft_with_reduction_keeps_the_joint_width_and_the_skill(tmp_path):
    trainer, problems = trainer_with(), [BY_RED, BY_GREEN]
    reduced = trainer.muldip_fsft(trainer.muldip(problems), problems, reduce=True)
    assert reduced(INPUTS).shape[1] == 2 * 7
    for network, labels in zip(reduced.networks, (RED, GREEN), strict=True):
        assert network.embedder.network[5].weight.shape == (7, 8)
        assert torch.equal(network.logits(INPUTS).argmax(1), labels)
    reduced.save(tmp_path / "net")
    assert torch.equal(load(tmp_path / "net")(INPUTS), reduced(INPUTS))


def test_multi_task_learns_both_problems_in_one_network():
    red, green = trainer_with().multi_task([BY_RED, BY_GREEN]).logits(INPUTS).split([3, 2], 1)
    assert torch.equal(red.argmax(1), RED)
    assert torch.equal(green.argmax(1), GREEN)


def test_multi_label_ranks_both_labels_over_all_others_by_torchs_margin_loss(monkeypatch):
    targets, losses = torch.stack([RED, 3 + GREEN], 1), []
    logits = trainer_with(epochs=20).multi_label([BY_RED, BY_GREEN]).logits(INPUTS)
    assert torch.equal(logits.topk(2).indices.sort().values, targets)

    monkeypatch.setattr(recipes, "train", lambda _net, _data, loss, *_, **__: losses.append(loss))
    untrained = trainer_with().multi_label([BY_RED, BY_GREEN])
    expected = F.multilabel_margin_loss(untrained.logits(INPUTS), F.pad(targets, (0, 3), value=-1))
    torch.testing.assert_close(losses[0](PIXELS, torch.stack([RED, GREEN], 1)), expected)


def test_recursive_goes_on_from_the_generic_network(monkeypatch):
    generic, starts, train = trainer_with().network(BY_GREEN), [], recipes.train

    def watched(network, *args, **options):
        starts.append(copy.deepcopy(network))
        train(network, *args, **options)

    monkeypatch.setattr(recipes, "train", watched)
    network = trainer_with().recursive([BY_RED, BY_GREEN])
    assert same_weights(starts[1].embedder, generic.embedder)
    assert torch.equal(network.logits(INPUTS).argmax(1), RED)


class Mine(nn.Module):
    """With a loose parameter, and a `view` that channels-last would break."""

    def __init__(self):
        super().__init__()
        self.convolution, self.dense = nn.Conv2d(3, 2, 8, 8), nn.Linear(32, 10)
        self.offset = nn.Parameter(torch.randn(32))

    def forward(self, images):
        return self.dense(self.convolution(images).view(len(images), -1) + self.offset)


def small_vit():
    return torchvision.models.VisionTransformer(32, 16, 1, 2, 16, 16)


@pytest.mark.parametrize(
    "make",
    [
        lambda: "timm/test_resnet",
        lambda: "timm/test_efficientnet@blocks.2",
        lambda: timm.create_model("test_efficientnet"),
        torchvision.models.shufflenet_v2_x0_5,
        Mine,
        small_vit,
    ],
)
def test_any_backbone_is_trained_reduced_and_saved(make, tmp_path):
    model, images = make(), torch.randn(2, 3, 32, 32)
    few = SourceProblem.of(PIXELS[:6], RED[:6])
    trainer = SourceTrainer(model, replace(QUIET, epochs=1), pretrained=False, size=32)
    reduced = trainer.fsft(trainer.network(few), few, width=5)
    reduced.save(tmp_path / "net")
    again = load(tmp_path / "net", *([model] if make in (Mine, small_vit) else []))
    assert again(images).shape == (2, 5)
    assert torch.equal(again.logits(images), reduced.logits(images))


def test_a_backbone_in_16_bits_is_trained_in_32():
    def start(dtype):
        module = copy.deepcopy(trained().embedder).bfloat16().to(dtype)
        return SourceTrainer(module, replace(QUIET, epochs=1), pretrained=True).network(BY_GREEN)

    assert same_weights(start(torch.bfloat16), start(torch.float32))


def test_a_saved_network_goes_straight_to_the_evaluation(tmp_path):
    task = write_sample_tasks(tmp_path)[1]
    problem = SourceProblem.of(task)
    SourceTrainer(backbone, QUIET, pretrained=False).ensemble(problem).save(tmp_path / "net")
    result = uf.evaluate(task, [load(tmp_path / "net")], progress=False, precision="float32")
    assert result.scores.iloc[0, 0] > 50  # Chance is 17.


def test_no_encoder_reads_the_map_of_just_one_network(tmp_path):
    task, joined = write_sample_tasks(tmp_path)[1], MulDiPNet([trained(), backbone()])
    models = {"whole": nn.Sequential(joined), "parts": tuple(joined.networks)}
    with pytest.warns(UserWarning, match="skipping whole:spm: whole has no feature map"):
        result = uf.evaluate(task, models, ["avg", "spm"], progress=False, precision="float32")
    assert sorted(result.scores.index) == ["parts:avg", "parts:spm", "whole:avg"]


def test_a_run_stopped_in_a_later_stage_ends_on_the_same_bits(tmp_path, monkeypatch):
    def run(folder):
        trainer = SourceTrainer(
            backbone, replace(QUIET, epochs=3, checkpoints=folder), pretrained=False
        )
        return trainer.fsft(trainer.recursive([BY_RED, BY_GREEN]), BY_RED)

    def counted(*args):
        steps.append(None)
        if len(steps) == 14:
            raise KeyboardInterrupt
        return prepare(*args)

    whole, steps = run(None), []
    monkeypatch.setattr(recipes, "prepare", counted)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path)
    assert same_weights(run(tmp_path), whole)
    assert len(steps) == 3 * 9 + 2 * 3 + 2  # Two stages have new batch norms to recompute.
    other = BY_GREEN.relabelled(torch.cat([GREEN[:1], 1 - GREEN[1:2], GREEN[2:]]), "green")
    with pytest.raises(ValueError, match="other labels"):
        SourceTrainer(
            backbone, replace(QUIET, epochs=3, checkpoints=tmp_path), pretrained=False
        ).network(other)


def test_workers_train_on_the_same_images_from_parquet(tmp_path, monkeypatch):
    task, spool = load_task(write_sample_tasks(tmp_path)[1]), Spool()
    images = pd.Series([spool.add(file.name, file.read_bytes()) for file in task.train.images])
    problem = SourceProblem.of(images, task.train.labels)
    kept = trainer_with(epochs=1).network(problem)
    monkeypatch.setattr("univfast.training.images._MAX_KEPT_BYTES", 0)
    assert same_weights(trainer_with(epochs=1, workers=2).network(problem), kept)


def test_processes_under_torchrun_agree_on_the_first_ones_groups(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([*command, *loopback, __file__, tmp_path], env=environment, check=True)
    first, second = load(tmp_path / "0"), load(tmp_path / "1")
    assert same_weights(first, second)
    assert first.logits(INPUTS).argmax(1).tolist() == groups_of_process(0).labels.tolist()


def groups_of_process(rank):
    return BY_RED.grouped([[0, 0, 1], [0, 1, 2]][rank], "groups")


if __name__ == "__main__":
    own, shared = groups_of_process(int(os.environ["RANK"])), trainer_with(checkpoints=sys.argv[1])
    shared.fsft(shared.network(own), own).save(f"{sys.argv[1]}/{os.environ['RANK']}")
