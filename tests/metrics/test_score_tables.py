import csv
import io

import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from univfast.metrics.tables import format_scores, read_scores

names = st.lists(st.text("'=+-@ \t\r\n,;\"aé1", min_size=1), min_size=1, max_size=3, unique=True)


@given(models=names, tasks=names, score=st.floats(0, 100))
@example(models=["NA", "007", "=SUM(A1)"], tasks=["model", "'=1"], score=100 / 3)
def test_names_and_scores_round_trip_and_no_cell_is_a_formula(tmp_path, models, tasks, score):
    scores = pd.DataFrame(score, index=pd.Index(models, name="model"), columns=tasks)
    text = format_scores(scores)
    path = tmp_path / "round_trip.csv"
    path.write_bytes(text.encode())

    pd.testing.assert_frame_equal(read_scores(path), scores, check_exact=True)
    for row in csv.reader(io.StringIO(text, newline="")):
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in row)


@pytest.mark.parametrize(
    "text",
    [
        "model,été\nnet,81.5\n",
        "\ufeffmodel,été\r\nnet,81.5\r\n,\r\n",
        "model;été\nnet;81,5\n",
        "model\tété\nnet\t81.5\n",
        "été,Method\n81.5,net\n",
        "sep=;\nmodel;été\nnet;81,5 %\n",
        "Results, March;;\n;;\n;Model;été\n;net;81,5\n",
        ",été,\nnet,81.5%,\n",
        'model,été\nnet,"81,5"\n',
    ],
)
def test_reads_what_spreadsheets_save(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert read_scores(tmp_path / "t.csv").to_dict() == {"été": {"net": 81.5}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "needs a header"),
        (b"model,a\n", "needs a header"),
        (b"model,a,b\nnet,1\n", "line 2: the score of 'net' on 'b' is not a number"),
        (b"model,a\nnet,81,5\n", "line 2: 3 cells for 2 columns"),
        (b'model,a\nnet,"1,234"\n', "not a number: '1,234'"),
        (b"model,a\nnet,n/a\n", "'net' on 'a' is not a number: 'n/a'"),
        ("model,été\nnet,1\n".encode("cp1252"), "not a CSV file in UTF-8"),
    ],
)
def test_a_malformed_table_is_explained(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(ValueError, match=rf"t\.csv.*{message}"):
        read_scores(tmp_path / "t.csv")
