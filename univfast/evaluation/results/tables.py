"""The CSV files of a results folder."""

import io
from collections.abc import Mapping

import pandas as pd

from univfast.common.spreadsheets import format_sheet, join_cells, unescape
from univfast.evaluation.diagnose import Diagnosis
from univfast.evaluation.results.folder import DOUBTS, PREDICTIONS, SCORES, encode
from univfast.evaluation.results.manifests import Manifest
from univfast.metrics.tables import format_scores


def format_tables(
    scores: pd.DataFrame, diagnoses: Mapping[str, Diagnosis], manifests: Mapping[str, Manifest]
) -> dict[str, bytes]:
    """By path in the folder. Episodes predict nothing, and so have only scores and manifests."""
    texts = {SCORES: format_scores(scores)}
    if any(diagnosis.predictions for diagnosis in diagnoses.values()):
        texts[PREDICTIONS] = format_sheet(
            ("task", "image", "label", "predicted", "confidence"),
            (
                (
                    task,
                    own.image,
                    join_cells(own.labels),
                    join_cells(own.predicted),
                    join_cells(own.confidences),
                )
                for task, diagnosis in diagnoses.items()
                for own in diagnosis.predictions
            ),
        )
        texts[DOUBTS] = format_sheet(
            ("task", "image", "label", "suggested", "confidence"),
            (
                (task, own.image, own.label, own.rival, join_cells([own.confidence]))
                for task, diagnosis in diagnoses.items()
                for own in diagnosis.doubts
            ),
        )
    tables = {name: encode(text) for name, text in texts.items()}
    return tables | {own.file: own.content for own in manifests.values() if own.file}


def parse_table(content: bytes) -> pd.DataFrame:
    """Names stay text. Confidences are numbers, unless some image has several labels or none."""
    table = pd.read_csv(io.BytesIO(content), dtype=str, keep_default_na=False).map(unescape)
    single = table["confidence"].str.fullmatch("[^;]+").all()
    return table.astype({"confidence": float}) if single else table
