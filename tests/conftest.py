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
