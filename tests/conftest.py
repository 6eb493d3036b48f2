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


def pytest_addoption(parser):
    parser.addoption("--emulate", action="store_true", help="test the CUDA kernels on the CPU")
    parser.addoption("--no-cublas", action="store_true", help="multiply for knn in plain torch")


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
