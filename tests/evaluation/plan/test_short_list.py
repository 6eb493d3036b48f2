"""`univfast evaluate photos` alone, with tiny networks from a hub that runs on this machine."""

import json
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.numpy import save_file as save_arrays
from safetensors.torch import save

from univfast.common.records import digest
from univfast.evaluation import load_predictor
from univfast.evaluation.plan.models import name_models
from univfast.evaluation.results import load_results
from univfast.features import load_backbone
from univfast.features.backbones.names import SHORT_NAMES, ModelName

TINY = ["test_efficientnet.r160_in1k", "test_resnet.r160_in1k", "test_vit.r160_in1k"]
FUSION = "+".join(SHORT_NAMES)


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        if self.server.down:
            return None  # The connection closes without an answer.
        content = self.server.files.get(self.path.replace("/resolve/main", ""))
        self.send_response(200 if content else 404)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", digest(content))
        self.send_header("Content-Length", str(len(content or b"")))
        if not content and self.path.startswith("/timm/"):
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.down, server.files = [], False, {}
    torch.manual_seed(0)
    for short, model in zip(list(SHORT_NAMES), TINY, strict=True):
        monkeypatch.setitem(SHORT_NAMES, short, f"timm/{model}@64px@100%")
        server.files[f"/timm/{model}/model.safetensors"] = save(
            timm.create_model(model).state_dict()
        )
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.chdir(tmp_path)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    with server:
        yield server
        server.shutdown()


def summary(folder):
    return json.loads((folder / "univfast-results/results.json").read_bytes())


def test_a_folder_is_a_whole_command(univfast, hub, hard_task, images_run, tmp_path):
    status, _, told = univfast("evaluate", hard_task)
    assert status == 0, told
    assert told.startswith(f"will download, once: timm/{TINY[0]} (1 MB), timm/{TINY[1]} (2 MB), ")
    assert " left\n" in told
    pairs = {f"{model}:{encoder}" for model in SHORT_NAMES for encoder in ("avg", "fused")}
    assert set(summary(tmp_path)["ranking"]) == {*pairs, f"{FUSION}:fused"}
    assert len(images_run) == 3 * 48  # Each network saw each image once.

    hub.requests.clear()
    predictor = load_predictor("univfast-results", "hard", f"{FUSION}:fused")
    assert predictor.predict([hard_task / "train/red/0.png"]) == ["red"]
    assert "download" not in univfast("evaluate", hard_task, "--no-cache", "--encoder=avg")[2]
    assert not hub.requests


def test_named_models_and_episodes_are_not_fused(evaluate, hub, hard_task):
    assert list(evaluate(hard_task, "resnet-50").scores.index) == ["resnet-50:avg"]
    episodes = evaluate(hard_task, episodes=4)
    assert set(episodes.scores.index) == {f"{model}:avg" for model in SHORT_NAMES}


def test_offline_it_uses_what_is_there(univfast, hub, hard_task, tmp_path):
    load_backbone("resnet-50")
    hub.down = True
    status, _, told = univfast("evaluate", hard_task, "--encoder=avg")
    assert status == 0, told
    assert f"cannot download timm/{TINY[0]}, timm/{TINY[2]}: " in told
    assert summary(tmp_path)["ranking"] == ["resnet-50:avg"]


@pytest.mark.parametrize("by_choice", [False, True])
@pytest.mark.parametrize("models", [[], ["--model", "dinov2-small"]])
def test_offline_it_says_at_once_what_is_missing(
    univfast, hub, hard_task, monkeypatch, tmp_path, models, by_choice
):
    hub.down, started = True, time.monotonic()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", by_choice)
    status, _, told = univfast("evaluate", hard_task, *models)
    (line,) = told.splitlines()
    assert status == 1
    assert f"timm/{TINY[2]}: " in line
    assert ("HF_HUB_OFFLINE" if by_choice else "cannot be reached") in line
    assert len(hub.requests) == len(set(hub.requests))  # Nothing was tried again.
    assert time.monotonic() - started < 20
    assert not (tmp_path / "univfast-results").exists()


def test_a_hub_id_is_fetched_without_its_other_files(univfast, hub, hard_task, tmp_path):
    hf = pytest.importorskip("transformers")
    config = hf.ResNetConfig(hidden_sizes=[8, 8], depths=[1, 1])
    hf.ResNetModel(config).save_pretrained(tmp_path / "saved")
    hf.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(tmp_path / "saved")
    served = {
        f"/some/net/{file.name}": file.read_bytes() for file in (tmp_path / "saved").iterdir()
    }
    hub.files |= served | {"/some/net/own.py": b"raise", "/some/net/pytorch_model.bin": b"pickle"}
    assert (
        "will download, once: hf/some/net"
        in univfast("evaluate", hard_task, "--model=hf/some/net")[2]
    )
    assert {path.replace("/resolve/main", "") for path in hub.requests} == set(served)

    assert "check its spelling" in univfast("evaluate", hard_task, "--model=hf/some/nett")[2]
    hub.down = True
    assert load_predictor("univfast-results", "hard").predict([hard_task / "train/red/0.png"])


def test_results_inside_the_task_are_no_class(univfast, hard_task, monkeypatch):
    shutil.rmtree(hard_task / "test")
    monkeypatch.chdir(hard_task / "train")
    first, again = (univfast("evaluate", ".", "--model=color@32px") for _ in range(2))
    assert first[0] == 0
    assert again[:2] == first[:2]


def test_the_real_short_list_shares_one_resize_and_crop():
    settings = [load_backbone(name, pretrained=False).preprocessing for name in SHORT_NAMES]
    framings = {(p.input_size, p.crop_pct, p.crop_mode, p.interpolation) for p in settings}
    assert framings == {((3, 224, 224), 1.0, "center", "bicubic")}
    assert name_models(FUSION) == [(FUSION, list(SHORT_NAMES))]


@pytest.mark.parametrize(
    ("name", "size"),
    [("dinov2-small", 98), ("dinov2-small@112px", 112), ("timm/resnet18@64px", 64), ("hog", 98)],
)
def test_a_size_gives_way_only_to_one_that_was_written(name, size):
    assert ModelName.at_size(name, 98).size == size


def test_the_default_folder_never_loses_another_tasks_results(
    univfast, make_task, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for task in make_task("first"), make_task("second"), "first/", "second":
        assert univfast("evaluate", task, "--model=color", "--size=32")[0] == 0
    saved = {own.name: list(load_results(own).scores) for own in tmp_path.glob("univfast-results*")}
    assert saved == {"univfast-results": ["first"], "univfast-results-2": ["second"]}
    assert univfast("predict", "univfast-results", "first/", "first/test/red/0.png")[0] == 0


def test_ready_features_are_not_expected_to_take_the_time_of_images(univfast, tmp_path):
    labels = np.arange(2000) % 2
    rows = np.random.default_rng(0).normal(size=(2000, 4)) + labels[:, None]
    save_arrays({"x": rows, "labels": labels}, tmp_path / "t.safetensors")
    status, _, told = univfast("evaluate", tmp_path / "t.safetensors", "--out", tmp_path / "out")
    assert (status, " left" in told) == (0, False)
