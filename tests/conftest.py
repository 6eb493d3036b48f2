import faulthandler
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Or ONNX Runtime would report to its makers.

SLOW_TEST_SECONDS = 1800
STDERR = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--emulate", metavar="CARD", help="test the CUDA kernels on the CPU, as sm_75")
    parser.addoption("--card", default="cuda", help="cpu rehearses the tests that need a GPU")
    parser.addoption("--no-cublas", action="store_true", help="multiply for knn in plain torch")


def pytest_configure(config):
    config.stash[STDERR] = os.dup(2)  # While a test runs, 2 itself is captured.
    config.add_cleanup(lambda: os.close(config.stash[STDERR]))


def pytest_collection_modifyitems(config, items):
    sanitized = "libasan" in os.environ.get("LD_PRELOAD", "")  # The emulation and the fuzzer.
    for item in items:
        if sanitized or item.get_closest_marker("large"):
            item.add_marker(pytest.mark.timeout(SLOW_TEST_SECONDS))


def pytest_timeout_set_timer(item, settings):
    """pytest-timeout acts through Python, which stuck native code never returns to.

    So a little later a watchdog that needs no GIL prints the stacks and ends the process.
    """
    seconds = 1.1 * settings.timeout + 1
    faulthandler.dump_traceback_later(seconds, exit=True, file=item.config.stash[STDERR])


def pytest_timeout_cancel_timer():
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture(autouse=True)
def _however_pytest_was_started(monkeypatch):
    """A background job inherits an ignored SIGINT, and a terminal its width and colours."""
    monkeypatch.setenv("COLUMNS", "100")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


@pytest.fixture
def card(pytestconfig):
    """The device for a test that needs a GPU. It needs `cuda` in its name, or in its file's."""
    import torch

    if (device := pytestconfig.getoption("card")) == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return device


@pytest.fixture(scope="session")
def wordnet():
    """The real WordNet 3.0, offline: Debian's if it is there, whatever NLTK data the user has."""
    import nltk.data

    from univfast.data.semantics.wordnet import DEBIAN_FOLDER, load_wordnet

    if (DEBIAN_FOLDER / "data.noun").is_file():
        nltk.data.path.clear()
    try:
        return load_wordnet()
    except LookupError as missing:
        pytest.skip(str(missing))


@pytest.fixture
def local_torchvision_model(tmp_path, monkeypatch):
    """Put random weights where torchvision keeps its downloads, and return the model's name."""
    import torch
    import torchvision

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    url = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url
    checkpoint = tmp_path / "torch/hub/checkpoints" / url.rpartition("/")[2]
    checkpoint.parent.mkdir(parents=True)
    torch.manual_seed(0)
    torch.save(torchvision.models.squeezenet1_1().state_dict(), checkpoint)
    return "torchvision/squeezenet1_1"
