"""Fitted estimators as files: a record of their settings, and of what they learned."""

from pathlib import Path
from typing import Any, Self

from sklearn.utils.validation import check_is_fitted

from univfast.common.files import write_atomically
from univfast.common.records import Record
from univfast.common.saved_classes import saved_class, saved_name
from univfast.common.stored import (
    Decoder,
    Encoder,
    FilePath,
    loading,
    read_saved,
    saved_content,
    within,
)

FORMAT_VERSION = 2


class Stored:
    """Gives an estimator `save` and `load`. Loading runs no code from the file."""

    def save(self, path: FilePath) -> None:
        """Writes the settings and what was learned. The file is replaced whole or not at all."""
        check_is_fitted(self)
        encoder = _EstimatorEncoder()
        notes = {"estimator_version": FORMAT_VERSION, "estimator": encoder.encode(self)}
        write_atomically({Path(path): Record(encoder.arrays, notes).to_bytes()})

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Reads what `save` wrote for an estimator of this class."""
        estimator = load(path)
        if not isinstance(estimator, cls):
            raise ValueError(f"{path} holds a {type(estimator).__name__}, not a {cls.__name__}")
        return estimator


def load(path: FilePath) -> Any:
    """Reads whichever estimator was saved at `path`."""
    with loading(path, "an estimator"):
        return estimator_from(read_saved(path))


def estimator_from(record: Record) -> Any:
    content = saved_content(record, "estimator", FORMAT_VERSION)
    estimator = _EstimatorDecoder(record.arrays).decode(content)
    check_is_fitted(estimator)
    return estimator


class _EstimatorEncoder(Encoder):
    def encode_object(self, value: Any, name: str) -> Any:
        if not (isinstance(value, Stored) and (kind := saved_name(type(value)))):
            return super().encode_object(value, name)
        public = {key: item for key, item in vars(value).items() if not key.startswith("_")}
        state = {key: self.encode(item, within(name, key)) for key, item in public.items()}
        return {"estimator": [kind, state]}


class _EstimatorDecoder(Decoder):
    def decode_tensor(self, name: str) -> Any:
        return self.arrays[name]  # Estimators keep NumPy arrays, which belong to no device.

    def decode_object(self, value: Any) -> Any:
        match value:
            case {"estimator": [name, state]}:
                state = {key: self.decode(item) for key, item in state.items()}
                learned = {key: state.pop(key) for key in list(state) if key.endswith("_")}
                estimator = saved_class(name, Stored)(**state)
                vars(estimator).update(learned)
                return estimator
        return super().decode_object(value)
