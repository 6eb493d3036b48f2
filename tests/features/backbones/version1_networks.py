"""Networks that the release a91f8ff read wrongly or rightly, and what it recorded of them.

Run with that release on the path, this writes `version1.json` and `version1.safetensors` again.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torchvision import models

import univfast as uf
from univfast.features import Backbone, Embedder, Preprocessing

HERE = Path(__file__).parent
PIXELS = Preprocessing((3, 64, 64), 0.9, mean=(0.5, 0.4, 0.3))


def noise(seed, *shape):
    """The same on every machine, unlike torch's initialisers."""
    return torch.from_numpy(np.random.RandomState(seed).uniform(-1, 1, shape)).float()


@torch.no_grad()
def filled(network, seed=0):
    for index, (name, tensor) in enumerate(network.state_dict().items()):
        if tensor.is_floating_point():
            values = noise(seed + index, *tensor.shape)
            if tensor.ndim > 1:
                tensor.copy_(values * (3 / tensor[0].numel()) ** 0.5)
            else:
                tensor.copy_(values / 10 + name.endswith(("weight", "running_var")))
    return network.eval()


def shufflenet(head=None):
    network = models.ShuffleNetV2([1, 1, 1], [4, 4, 8, 8, 12], num_classes=5)
    network.fc = head or network.fc
    return filled(network)


def resnet(seed=0, **options):
    return filled(timm.create_model("test_resnet", num_classes=5, **options), seed)


def without_fc(network):
    network.fc = nn.Identity()
    return network


def levit():
    options = {"img_size": 64, "embed_dim": (16, 32, 48), "depth": (1, 1, 1), "num_classes": 5}
    return filled(timm.create_model("levit_conv_128s", **options))


def hiera():
    return filled(timm.create_model("hiera_tiny_224", img_size=(64, 64), embed_dim=4))


def log_softmax():
    return shufflenet(nn.Sequential(nn.Linear(12, 5), nn.LogSoftmax(1)))


# By name: a function that builds it, and the chosen layer.
MODULES = {
    "plain": (shufflenet, None),
    "log-softmax": (log_softmax, None),
    "parallel": (lambda: nn.DataParallel(shufflenet()), None),
    "parallel layer": (lambda: nn.DataParallel(shufflenet()), "module.stage3"),
    "cut": (lambda: without_fc(resnet()), None),
    "levit": (levit, None),
    "hiera": (hiera, None),
    "hiera layer": (hiera, "blocks.2"),
}
# By name: the architecture, and a function that gives the checkpoint's content.
CHECKPOINTS = {
    "sound": ("timm/test_resnet", lambda: {"state_dict": resnet().state_dict()}),
    "average": (
        "timm/test_resnet",
        lambda: {"state_dict": resnet().state_dict(), "state_dict_ema": resnet(1).state_dict()},
    ),
    "deeper": ("timm/test_resnet", lambda: resnet(layers=(1, 1, 2, 1)).state_dict()),
    "googlenet": (
        "torchvision/googlenet",
        lambda: filled(models.googlenet(num_classes=5, init_weights=False)).state_dict(),
    ),
}


def source_of(name, folder):
    if name in MODULES:
        return MODULES[name][0]()
    architecture, content = CHECKPOINTS[name]
    torch.save(content(), folder / f"{name}.pth")
    return f"{architecture}={folder / name}.pth"


def answers(backbone):
    with backbone.frozen_on(torch.device("cpu")):
        outputs = backbone(noise(0, 1, *backbone.preprocessing.input_size))
    parts = {"avg": outputs.pooled, "spm": outputs.map, "cbs": outputs.logits}
    return {encoder: part.contiguous() for encoder, part in parts.items() if part is not None}


def write(folder):
    for index in range(12):
        path = folder / "task" / ("train", "test")[index // 8] / "ab"[index % 2] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(127 * noise(index, 32, 32, 3).numpy() + 128)).save(path)
    sources = {name: source_of(name, folder) for name in CHECKPOINTS}
    for name, (build, layer) in MODULES.items():
        sources[name] = Backbone(name, build(), PIXELS, layer)
    uf.evaluate(folder / "task", sources, precision="float32").save(folder / "results")
    cards = json.loads((folder / "results/results.json").read_text())["models"]
    cards = {name: {**card, "source": None} for name, (card,) in cards.items()}
    (HERE / "version1.json").write_text(json.dumps(cards, indent=1) + "\n")

    sources["sound"] = uf.features.load_backbone(sources["sound"])
    tensors = {
        f"{name}:{encoder}": tensor
        for name in ("sound", *MODULES)
        for encoder, tensor in answers(sources[name]).items()
        if tensor.numel() < 3000
    }
    save_file(tensors, HERE / "version1.safetensors")
    network = log_softmax()
    Embedder(network, PIXELS).save(HERE / "version1_embedder.safetensors")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch))
