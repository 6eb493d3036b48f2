"""One way to open whatever univfast saved."""

from pathlib import Path
from typing import Any

from torch import nn

from univfast.common.stored import FilePath, loading, read_saved


def load(path: FilePath, *instances: nn.Module) -> Any:
    """Open a saved estimator, a saved module, or a folder of results. It runs no code from them.

    Args:
        path: A file that `save` wrote, or the folder of an evaluation, or its `results.json`.
        instances: For a module, one of each class of your own in it, which a file cannot build.

    Returns:
        The fitted estimator; the module, on the CPU and in eval mode; or the `Evaluation`.
    """
    # Each kind imports only its own layer: a module needs no scikit-learn.
    if Path(path).is_dir() or Path(path).name == "results.json":
        from univfast.evaluation.results import load_results

        return load_results(path)
    with loading(path, "an estimator or a module"):
        record = read_saved(path)
        if "estimator" in record.notes:
            from univfast.estimators.storage import estimator_from

            return estimator_from(record)
        from univfast.features.backbones.storage import module_from

        return module_from(record, instances)
