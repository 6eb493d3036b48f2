import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from univfast.data import WordVectors

WORDS = ["the", '"', "nan", "null", ". . .", "at a@b.com", "1.5", "#", "\x85", "a\xa0b", "route 66"]
VECTORS = np.random.default_rng(0).normal(size=(len(WORDS), 4)).astype(np.float32)
VECTORS[0, 0] = 1e-7
NUMBER = r"-?[0-9]{1,2}(\.[0-9]{0,8})?(e-0[0-9])?"
CLEAN = "".join(f"{w} {' '.join(map(str, v))}\n" for w, v in zip(WORDS, VECTORS, strict=True))


def read(folder, content, **options):
    path = folder / "vectors.txt"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return WordVectors.read(path, **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        f"{len(WORDS)} 4\n" + CLEAN.replace("\n", " \n"),
        f"\ufeff{len(WORDS)} 4\n" + CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n") + "\r\n\r\n",
        CLEAN.rstrip(),
        CLEAN.replace("nan ", "nan\t").replace("null ", "null   "),
        CLEAN.replace("null ", "the 9 9 9 9\nnull "),
        "\n\n " + CLEAN.replace("\n", "\n \n "),
    ],
    ids=["glove", "word2vec", "bom", "windows", "no last newline", "tabs", "repeat", "gaps"],
)
def test_files_as_they_come(tmp_path, text):
    words = read(tmp_path, text)
    assert list(words) == WORDS
    np.testing.assert_array_equal(words.vectors, VECTORS)
    assert read(tmp_path, text, limit=3).words == tuple(WORDS[:3])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.lists(
        st.text(st.characters(codec="utf-8", min_codepoint=33), min_size=1), min_size=1, unique=True
    ),
    st.integers(1, 5),
)
def test_any_words_come_back(tmp_path_factory, words, dim):
    vectors = np.random.default_rng(dim).normal(size=(len(words), dim)).astype(np.float32)
    lines = [f"{w} {' '.join(map(str, v))}" for w, v in zip(words, vectors, strict=True)]
    found = read(tmp_path_factory.mktemp("words"), "\n".join([f"{len(words)} {dim}", *lines]))
    assert list(found) == words
    np.testing.assert_array_equal(found.vectors, vectors)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("a 1 2\rb 3 4\r", "end in CR alone"),
        ("just words\n", "first line"),
        ("a 1 2\n\nb 1\n", "line 3 has 1 numbers, expected 2"),
        ("a 1 2\nb 0.5 0.5 0.5\n", "line 2 has more than 2"),
        ("a 1 2\nb 1,5 2\n", "line 2 does not end in 2 numbers"),
        ("a 1 2\nb nan 2\n", "vector of 'b' is not finite"),
        ("3 2\na 1 2\n", "promises 3 words, but 1 follow"),
        (b"a 1 2\n\xe9 1 2\n", "UTF-8: line 2"),
        (b"1 4\nthe " + VECTORS[0].tobytes(), "text file"),
        (CLEAN.encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def test_a_long_file_keeps_its_order_and_first_vectors_and_names_its_first_bad_line(tmp_path):
    lines = [f"a word{row % 1500}" + f" {row}.0" * 100 for row in range(2000)]
    found = read(tmp_path, "\n".join(lines))
    assert list(found) == [f"a word{row}" for row in range(1500)]
    assert (found.vectors == np.arange(1500)[:, None]).all()
    lines[1200], lines[1201], lines[1900] = lines[1200] + "x", "short 1", "short 2"
    with pytest.raises(ValueError, match="line 1201 does not end in 100 numbers"):
        read(tmp_path, "\n".join(lines))


def test_a_limit_stops_before_a_broken_line(tmp_path):
    assert read(tmp_path, "9 2\na 1 2\n\nb 3 4\nc 5", limit=2).words == ("a", "b")


def test_a_repeated_word_counts_towards_the_header_and_the_limit(tmp_path):
    text = "3 1\na 1\na 2\nb 3\n"
    assert read(tmp_path, text).vectors.tolist() == [[1], [3]]
    assert read(tmp_path, text, limit=2).words == ("a",)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.from_regex(NUMBER, fullmatch=True), min_size=1))
def test_numbers_are_pythons_to_the_bit(tmp_path_factory, fields):
    found = read(tmp_path_factory.mktemp("words"), " ".join(["word", *fields]))
    assert found.vectors.tobytes() == np.float32([*map(float, fields)]).tobytes()


@pytest.mark.parametrize("field", ["-", ".", "1,5", "1/5", "1.2.3", "1.:", "--1", "x.5", "1.5x"])
def test_what_only_looks_like_a_number_is_refused(tmp_path, field):
    with pytest.raises(ValueError, match="line 2 does not end in 2 numbers"):
        read(tmp_path, f"a 1 2\nb 0.5 {field}")


def test_reading_holds_little_more_than_the_vectors(tmp_path):
    path = tmp_path / "vectors.txt"
    path.write_text("".join(f"word{row}{' -0.12345' * 300}\n" for row in range(10_000)))
    tracemalloc.start()
    try:
        words = WordVectors.read(path)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * words.vectors.nbytes


def test_a_name_from_a_macos_folder_finds_its_word():
    assert WordVectors(["tea", "caf\xe9"], np.eye(2)).find("Cafe\u0301") == 1


def test_lookup_prefers_the_whole_name_and_names_what_is_missing():
    words = WordVectors(["Apple", "apple", "sea_lion", "sea", "lion", "otter"], np.eye(6))
    found = words.lookup(["Apple", "APPLE", "Sea lion", "sea+otter"])
    np.testing.assert_array_equal(found, [*np.eye(6)[:3], [0, 0, 0, 0.5, 0, 0.5]])
    with pytest.raises(ValueError, match="no word vector for 'sea_cow', 'yak', ''"):
        words.lookup(["sea_cow", "lion", "yak", ""])


def test_a_networks_embedding_serves_as_vectors():
    weight = torch.eye(2, dtype=torch.bfloat16, requires_grad=True)
    assert WordVectors(["a", "b"], weight).lookup(["b"]).tolist() == [[0, 1]]


def test_bad_arrays():
    with pytest.raises(ValueError, match="'a' twice"):
        WordVectors(["a", "b", "a"], np.eye(3))
    with pytest.raises(ValueError, match=r"shape \[2, d\], got \[3, 3\]"):
        WordVectors(["a", "b"], np.eye(3))
    with pytest.raises(TypeError, match="strings, got nan"):
        WordVectors(["a", float("nan")], np.eye(2))
