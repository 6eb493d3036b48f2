"""Say which weights will be downloaded, and which cannot be, before any time is spent."""

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from univfast.evaluation.plan.models import Model, Part
from univfast.evaluation.plan.settings import Run
from univfast.features.backbones.names import ModelName
from univfast.features.backbones.published import bytes_to_fetch

Answers = dict[Part, int | OSError]  # The bytes to download, or why they cannot be had.


def check_downloads(models: Sequence[Model], run: Run) -> None:
    """Raise unless the weights of all can be had."""
    answers = _ask(models)
    if problems := _problems(answers):
        raise OSError(problems)
    _announce(answers, run)


def obtainable(models: Sequence[Model], run: Run) -> list[Model]:
    """Those whose weights can be had, with a warning about the others."""
    answers = _ask(models)
    kept = [m for m in models if not any(isinstance(answers.get(p), OSError) for p in m.parts)]
    if not kept:
        raise OSError(
            f"{_problems(answers)}. Copy a Hugging Face cache here and point HF_HOME to it, "
            "or use a model that needs no weights: --model sift --encoder fisher"
        )
    if problems := _problems(answers):
        warnings.warn(f"{problems}; going on with the rest", stacklevel=2)
    _announce(answers, run)
    return kept


def _ask(models: Sequence[Model]) -> Answers:
    """All at once, since a network that is down may keep each waiting."""
    parts = dict.fromkeys(part for model in models for part in model.parts)
    # A part that has its card has its files too.
    names = {
        p: ModelName.parse(p.source) for p in parts if isinstance(p.source, str) and not p.card
    }

    def answer(name: ModelName) -> int | OSError:
        try:
            return 0 if name.checkpoint else bytes_to_fetch(name.library, name.model)
        except OSError as error:
            return error

    with ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(answer, names.values()), strict=True))


def _problems(answers: Answers) -> str:
    by_cause: dict[str, list[str]] = {}
    for part, answer in answers.items():
        if isinstance(answer, OSError):
            by_cause.setdefault(str(answer), []).append(_published_name(part))
    return "; ".join(
        f"cannot download {', '.join(dict.fromkeys(names))}: {cause}"
        for cause, names in by_cause.items()
    )


def _announce(answers: Answers, run: Run) -> None:
    sizes = {_published_name(p): n for p, n in answers.items() if isinstance(n, int) and n}
    if sizes:
        listed = ", ".join(f"{name} ({size / 1e6:,.0f} MB)" for name, size in sizes.items())
        run.progress.log(f"will download, once: {listed}")


def _published_name(part: Part) -> str:
    name = ModelName.parse(str(part.source))
    return f"{name.library}/{name.model}"
