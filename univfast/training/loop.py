"""Minimise a loss over batches: on one device or several processes, resuming where it stopped."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from univfast.common.checks import check_number
from univfast.common.devices import choose_device, choose_precision
from univfast.common.files import prepare_folder
from univfast.common.modules import BatchNorm
from univfast.common.processes import ProcessGroup, default_group
from univfast.common.progress import Progress, show_progress
from univfast.common.records import digest
from univfast.training.batch_norm import averaging_statistics, stale_norms, trained_norms
from univfast.training.batches import Batches, Data
from univfast.training.checkpoint import History, State
from univfast.training.settings import Training, seeded

Rates = Mapping[nn.Module | nn.Parameter, float]
_BATCHES_FOR_STATISTICS = 32


def train(
    model: nn.Module,
    data: Data,
    loss: Callable[..., Tensor],
    training: Training | None = None,
    *,
    name: str = "training",
    rates: Rates | None = None,
    in_eval_mode: Iterable[nn.Module] = (),
    validate: Callable[[], float] | None = None,
    depends_on: Mapping[str, object] | None = None,
) -> History:
    """Train `model` in place, and leave it in eval mode on the device that it came from.

    Before each validation and at the end, `loss` is called on up to 32 more batches, with no step,
    to recompute the batch norms' statistics.

    Args:
        data: Tensors with a row for each item, or a `Dataset` whose items are tuples.
        loss: Takes a batch's tensors, which are on the device, and returns their mean loss.
        name: Labels the progress bar and names the checkpoint, so each stage needs its own.
        rates: Multiples of the learning rate for parts of the model; a later entry overrides an
            earlier one. At 0, a part is not trained.
        in_eval_mode: Parts whose batch-norm statistics stay fixed and whose dropout is off.
        validate: Scores the model after each epoch. The highest-scoring weights are kept.
        depends_on: What else decides the outcome, such as the loss's settings or pretrained
            weights, as JSON values and tensors. A checkpoint made with other values is refused.
    """
    training = training or Training()
    device = choose_device(training.device)
    processes = default_group(device)
    has_batch_norm = any(isinstance(part, BatchNorm) for part in model.modules())
    batches = Batches(data, training, processes, pairs=has_batch_norm)
    reduced = choose_precision(training.precision, device) == "bfloat16"
    in_eval_mode, pretrained = list(in_eval_mode), trained_norms(model)

    with (
        _lent(model, device, rates or {}) as trained,
        show_progress(training.progress and processes.is_main) as progress,
    ):
        state = State(model, training.make_optimizer(trained), training.essentials())
        path = _resume(state, training, name, batches, processes, depends_on or {})
        objective: nn.Module = (local := _Objective(model, loss, reduced))
        if processes.size > 1:  # All start from the main one's weights, and average gradients.
            objective = DistributedDataParallel(objective, find_unused_parameters=True)
        done = len(state.history.losses)
        progress.start(name, (training.epochs - done) * len(batches))
        for epoch in range(done, training.epochs):
            model.train()
            for part in in_eval_mode:
                part.eval()
            with seeded(training.seed, epoch, processes.rank):
                total = _run_epoch(objective, state, batches, training, processes, progress)
            mean = sum(processes.all_values(total)) / batches.items
            if not math.isfinite(mean):
                raise FloatingPointError(
                    f"the loss of {name} is {mean} in epoch {epoch + 1}: "
                    "check the data for NaN, or lower the learning rate"
                )
            state.history.losses.append(mean)
            will_be_used = validate or epoch + 1 == training.epochs
            stale = stale_norms(model, pretrained, (epoch + 1) * len(batches))
            if will_be_used and state.recomputes_statistics and stale:
                # Gradients stay on, since a loss may take some of its own.
                with (
                    averaging_statistics(model, stale, processes),
                    seeded(training.seed, processes.rank),
                ):
                    for batch, _, _ in islice(batches.of_epoch(epoch), _BATCHES_FOR_STATISTICS):
                        local(*batch)
            if processes.size > 1:  # Each has updated its buffers by itself.
                for buffer in model.buffers():
                    torch.distributed.broadcast(buffer, 0)
            if validate:
                model.eval()
                with torch.no_grad(), seeded(training.seed):
                    state.add_score(processes.all_values(float(validate()))[0])
            if path and processes.is_main:
                state.save(path)
            score = f", validation {state.history.scores[-1]:.4g}" if validate else ""
            progress.log(f"{name}: epoch {epoch + 1} of {training.epochs}, loss {mean:.4g}{score}")
        processes.barrier()  # Nobody goes on to read a checkpoint that is still being written.
        if state.best:
            model.load_state_dict(state.best)
    return state.history


class _Objective(nn.Module):
    """The loss as a module, since DistributedDataParallel must see the whole forward pass."""

    def __init__(self, model: nn.Module, loss: Callable[..., Tensor], reduced: bool) -> None:
        super().__init__()
        self.model, self.loss, self.reduced = model, loss, reduced

    def forward(self, *batch: Tensor) -> Tensor:
        with torch.autocast(batch[0].device.type, torch.bfloat16, enabled=self.reduced):
            return self.loss(*batch)


def _run_epoch(
    objective: nn.Module,
    state: State,
    batches: Batches,
    training: Training,
    processes: ProcessGroup,
    progress: Progress,
) -> float:
    """Return the loss, summed over this process's items."""
    epoch = len(state.history.losses)
    total = torch.zeros((), device=processes.device)
    for step, (batch, own, whole) in enumerate(batches.of_epoch(epoch), epoch * len(batches)):
        training.set_rate(state.optimizer, step, training.epochs * len(batches))
        loss = objective(*batch)
        # The processes' gradients are averaged, but their parts may differ in size.
        (loss * (own * processes.size / whole)).backward()
        state.optimizer.step()
        state.optimizer.zero_grad()
        total += own * loss.detach()
        progress.advance(1)
    return total.item()


@contextmanager
def _lent(
    model: nn.Module, device: torch.device, rates: Rates
) -> Iterator[dict[nn.Parameter, float]]:
    """Hold the model on `device`, and yield the rate of each parameter that is to be trained."""
    if (first := next(model.parameters(), None)) is None:
        raise ValueError(f"the model, a {type(model).__name__}, has no parameters to train")
    multiples = dict.fromkeys(model.parameters(), 1.0)
    for part, rate in rates.items():
        for parameter in part.parameters() if isinstance(part, nn.Module) else [part]:
            if parameter not in multiples:
                raise ValueError(f"rates has a {type(part).__name__} that is not in the model")
            multiples[parameter] = check_number("a multiple in rates", rate, 0)
    learning = [parameter for parameter in multiples if parameter.requires_grad]
    if not (trained := {p: multiples[p] for p in learning if multiples[p]}):
        raise ValueError("every parameter of the model is frozen")
    home = first.device
    try:
        model.to(device).zero_grad()
        for parameter in learning:
            parameter.requires_grad_(parameter in trained)
        with (
            torch.enable_grad(),
            torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        ):
            yield trained
    finally:
        for parameter in learning:
            parameter.requires_grad_(True)
        model.to(home).eval().zero_grad()


def _resume(
    state: State,
    training: Training,
    name: str,
    batches: Batches,
    processes: ProcessGroup,
    depends_on: Mapping[str, object],
) -> Path | None:
    """Load the run's checkpoint if there is one, and return where the next ones go."""
    if training.checkpoints is None:
        return None
    path = prepare_folder(training.checkpoints, "checkpoints") / f"{name}.safetensors"
    groups = [(group["multiple"], len(group["params"])) for group in state.optimizer.param_groups]
    shapes = {key: tensor.shape for key, tensor in state.model.state_dict().items()}
    state.identity |= {"data": batches.digest(), "layers": digest(shapes), "rates": digest(groups)}
    state.identity |= {key: digest(value) for key, value in depends_on.items()}
    if path.exists():
        state.restore(path)
    if len(set(processes.all_values(len(state.history.losses)))) > 1:
        raise ValueError(
            f"the processes see different files at {path}: use a folder that all share"
        )
    return path
