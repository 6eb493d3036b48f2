"""Hugging Face's layouts, against what `datasets` itself writes and reads."""

import io
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from PIL import Image

from univfast.data import load_task, read_image

datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAMES = ["tench, Tinca tinca", "hot dog", "dog"]
TRAIN = {grey: NAMES[grey % 3] for grey in range(6)}
TEST = {grey: NAMES[grey % 3] for grey in range(10, 13)}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "pets").mkdir()
    return tmp_path / "pets"


def png(grey):
    content = io.BytesIO()
    Image.new("L", (4, 4), grey).save(content, "PNG")
    return content.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def dataset(greys, labels=None, feature=None):
    feature = feature or datasets.ClassLabel(names=NAMES)
    columns = {
        "image": [{"bytes": png(grey), "path": None} for grey in greys],
        "label": labels or [grey % 3 for grey in greys],
    }
    features = datasets.Features({"image": datasets.Image(), "label": feature})
    return datasets.Dataset.from_dict(columns, features)


def shard(path, greys, *args, bare=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset(greys, *args).to_parquet(path)
    if bare:
        table = pq.read_table(path)
        pq.write_table(pa.table({name: table[name] for name in table.column_names}), path)


def card(root, **header):
    put(root / "README.md", f"---\n{yaml.safe_dump(header)}---\n# Pets\n")


def ours(path, **options):
    task = load_task(path, **options)

    def name(label):
        if task.multilabel:
            return {c for c, mark in zip(task.classes, label, strict=True) if mark}
        return task.classes[label]

    return [
        {
            read_image(i).getpixel((0, 0))[0]: name(n)
            for i, n in zip(s.images, s.labels, strict=True)
        }
        for s in (task.train, task.test)
    ]


def theirs(root, *config):
    loaded = datasets.load_dataset(str(root), *config, cache_dir=str(root.parent / "cache"))
    splits = [loaded["train"], loaded["test" if "test" in loaded else "validation"]]
    name = getattr(splits[0].features["label"], "int2str", str)
    return [{row["image"].getpixel((0, 0)): name(row["label"]) for row in s} for s in splits]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("data/train-0000{}-of-00002", "data/test-00000-of-00001"),
        ("data/train-0000{}-of-00002-9f3a", "data/validation-00000-of-00001-07c1"),
        ("default/train/000{}", "default/test/0000"),
        ("default/partial-train/000{}", "default/partial-test/0000"),
        ("plain/train-0000{}-of-00002", "plain/test-00000-of-00001"),
        ("train/part-{}", "dev/part-0"),
        ("pets-train-{}", "pets-test"),
        ("train_{}", "eval"),
    ],
)
def test_shards_are_read_as_datasets_reads_them(root, train, test):
    shard(root / f"{train.format(0)}.parquet", [0, 1, 2])
    shard(root / f"{train.format(1)}.parquet", [3, 4, 5])
    shard(root / f"{test}.parquet", TEST)
    put(root / "README.md", "# Pets")
    assert ours(root) == theirs(root) == [TRAIN, TEST]
    put(root / "assets/banner.png", png(0))
    assert ours(root) == [TRAIN, TEST]


def test_a_saved_dataset_is_read(root):
    splits = datasets.DatasetDict(train=dataset(TRAIN), test=dataset(TEST))
    splits.save_to_disk(root, num_shards={"train": 2, "test": 1})
    assert ours(root) == [TRAIN, TEST]
    drawn = ours(root / "train")
    assert drawn[0] | drawn[1] == TRAIN


@pytest.mark.parametrize("kind", [None, "Sequence", "List", "LargeList"])
@pytest.mark.parametrize("place", ["schema", "README.md", "dataset_infos.json"])
def test_class_names_are_found_wherever_they_are_kept(root, kind, place):
    feature, expected = datasets.ClassLabel(names=NAMES), [TRAIN, TEST]
    if kind:
        feature = getattr(datasets, kind)(feature)
        expected = [{g: {NAMES[g % 3], NAMES[0]} for g in greys} for greys in expected]
    for split, greys in (("train", TRAIN), ("test", TEST)):
        labels = kind and [sorted({0, grey % 3}) for grey in greys]
        path = root / f"data/{split}-00000-of-00001.parquet"
        shard(path, greys, labels, feature, bare=place != "schema")
    features = datasets.Features({"image": datasets.Image(), "label": feature})
    if place == "README.md":
        infos = datasets.info.DatasetInfosDict(default=datasets.DatasetInfo(features=features))
        infos.write_to_directory(root)
    elif place != "schema":
        put(root / place, json.dumps({"user--pets": {"features": features.to_dict()}}))
    assert ours(root) == ours(root / "data") == expected


def test_shards_may_number_their_classes_differently(root):
    shard(root / "train.parquet", TRAIN)
    shard(root / "test.parquet", TEST, [1, 0, 2], datasets.ClassLabel(names=NAMES[::-1]))
    assert ours(root) == [TRAIN, TEST]


def test_one_of_several_configurations_must_be_named(root):
    for config in ("big", "small"):
        shard(root / config / "train/0000.parquet", TRAIN)
        shard(root / config / "test/0000.parquet", TEST)
    with pytest.raises(ValueError, match=r"several data sets \(big, small\).*pets/big"):
        load_task(root)
    assert ours(root / "small") == [TRAIN, TEST]


def test_unrelated_tables_in_one_folder_are_not_merged(root):
    shard(root / "cats.parquet", TRAIN)
    dataset(TEST).add_column("split", ["test"] * 3).to_parquet(root / "dogs.parquet")
    with pytest.raises(ValueError, match=r"several data sets \(cats.parquet, dogs.parquet\)"):
        load_task(root)


def test_the_card_says_which_files_make_a_split(root):
    shard(root / "files/a.parquet", TRAIN)
    shard(root / "files/b.parquet", TEST)

    def config(name, train, test):
        files = [{"split": "train", "path": f"files/{train}*"}, {"split": "test", "path": [test]}]
        return {"config_name": name, "data_files": files}

    configs = [config("ab", "a", "files/b.parquet"), config("ba", "b", "files/a.parquet")]
    card(root, configs=configs)
    assert ours(root / "ba") == theirs(root, "ba") == [TEST, TRAIN]
    with pytest.raises(ValueError, match=r"several data sets \(ab, ba\)"):
        load_task(root)
    card(root, configs=[configs[0] | {"default": True}, configs[1]])
    with pytest.warns(UserWarning, match="reading ab, the default"):
        assert ours(root) == [TRAIN, TEST]
    (root / "files/b.parquet").unlink()
    with pytest.raises(ValueError, match="missing the shards of its test split"):
        load_task(root / "ab")


@pytest.mark.parametrize("form", ["data/{}-00000-of-00001", "{}-00000", "{}", "default/{}/0000"])
@pytest.mark.parametrize("tested", ["test", "validation"])
def test_only_test_is_test(root, form, tested):
    for split, greys in (
        ("train", TRAIN),
        (tested, TEST),
        ("test_contrast", [20]),
        ("extra", [21]),
    ):
        shard(root / f"{form.format(split)}.parquet", greys)
    with pytest.warns(UserWarning, match="ignoring extra, test_contrast"):
        assert ours(root) == [TRAIN, TEST]


@pytest.mark.parametrize("more", ["train_b", "train-extra", "more_train"])
def test_more_training_files_join_train(root, more):
    for name, greys in (("train", [0, 1, 2]), (more, [3, 4, 5]), ("test", TEST)):
        shard(root / f"{name}.parquet", greys)
    with pytest.warns(UserWarning, match=f"reading {more} as part of"):
        assert ours(root) == theirs(root) == [TRAIN, TEST]


def test_shards_named_as_a_split_do_not_join_train(root):
    for name, greys in (("train", TRAIN), ("train_b", [20]), ("test", TEST)):
        shard(root / f"data/{name}-00000-of-00001.parquet", greys)
    with pytest.warns(UserWarning, match="ignoring train_b"):
        assert ours(root) == theirs(root) == [TRAIN, TEST]


def test_unlabelled_test_shards_give_way_to_validation(root):
    shard(root / "data/train-00000-of-00001.parquet", TRAIN)
    shard(root / "data/validation-00000-of-00001.parquet", TEST)
    shard(root / "data/test-00000-of-00001.parquet", [20, 21], [-1, -1])
    with pytest.warns(UserWarning, match="has no labels: testing on its val split"):
        assert ours(root) == [TRAIN, TEST]


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        (["train-00000-of-00003", "train-00002-of-00003"], "train-00001-of-00003.parquet is miss"),
        (["train-00000-of-00003", "train-00001-of-00003"], "train-00002-of-00003.parquet is miss"),
        (["train-00001-of-00003", "train-00002-of-00003"], "train-00000-of-00003.parquet is miss"),
        (["train/0000", "train/0002"], "0001.parquet is missing"),
        (["train/0001"], "0000.parquet is missing"),
        (["train-0", "train-2"], "train-1.parquet is missing"),
        (["train-00000-of-00001", "train-00000-of-00002"], "several exports"),
    ],
)
def test_a_missing_shard_is_an_error(root, shards, message):
    for name in shards:
        shard(root / f"{name}.parquet", TRAIN)
    with pytest.raises(ValueError, match=message):
        load_task(root)


@pytest.mark.parametrize("names", [("1-of-2", "2-of-2"), ("2019", "2021"), ("a", "b")])
def test_shards_numbered_otherwise_are_whole(root, names):
    shard(root / f"train-{names[0]}.parquet", [0, 1, 2])
    shard(root / f"train-{names[1]}.parquet", [3, 4, 5])
    shard(root / "test.parquet", TEST)
    assert ours(root) == [TRAIN, TEST]


def test_a_clone_without_its_large_files_is_explained(root):
    put(root / "data/train-00000-of-00001.parquet", "version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match=r"Git LFS pointer.*git lfs pull"):
        load_task(root)


@pytest.mark.parametrize("cell", [str, lambda path: {"bytes": None, "path": path}])
def test_parquet_may_hold_paths(root, cell):
    (root / "data").mkdir()
    for split, greys in (("train", TRAIN), ("test", TEST)):
        for grey in greys:
            put(root / f"images/{grey}.png", png(grey))
        columns = {"image": [cell(f"images/{g}.png") for g in greys], "label": [*greys.values()]}
        pq.write_table(pa.table(columns), root / f"data/{split}.parquet")
    assert ours(root) == [TRAIN, TEST]


def image_folder(folder, kind, files, **more):
    for name, grey in files.items():
        put(folder / name, png(grey))
    labels = [NAMES[grey % 3] for grey in files.values()]
    frame = pd.DataFrame({"file_name": list(files), "label": labels} | more).dropna(axis=1)
    if kind == "jsonl":
        frame.to_json(folder / "metadata.jsonl", orient="records", lines=True)
    else:
        getattr(frame, f"to_{kind}")(folder / f"metadata.{kind}", index=False)


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(("above", "name"), [("", "{0}.png"), ("data", "day{1}/{0}.png")])
def test_metadata_in_each_split_gives_the_labels(root, kind, above, name):
    for split, greys in (("train", TRAIN), ("test", TEST)):
        image_folder(root / above / split, kind, {name.format(g, g % 2): g for g in greys})
    assert ours(root) == theirs(root) == [TRAIN, TEST]


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_metadata_at_the_top_gives_the_labels(root, kind):
    image_folder(root, kind, {f"{grey}.png": grey for grey in TRAIN})
    train, test = ours(root)
    assert train | test == TRAIN
    image_folder(root, kind, {f"{'train' if g < 9 else 'test'}/{g}.png": g for g in TRAIN | TEST})
    assert ours(root) == [TRAIN, TEST]


def test_metadata_without_labels_lends_its_groups_to_class_folders(root):
    files = {f"{name}/{grey}.png": grey for grey, name in TRAIN.items()}
    image_folder(root, "csv", files, label=None, patient=[0, 0, 0, 1, 1, 1])
    with pytest.warns(UserWarning, match="tested on 3 of its 6 images"):
        train, test = ours(root)
    assert train | test == TRAIN
    assert sorted(test) in ([0, 1, 2], [3, 4, 5])
    put(root / "metadata.csv", "file_name,patient\n0.png,0\n")
    with pytest.raises(ValueError, match="'patient' cannot keep related images together"):
        load_task(root)


def class_folders(root, **splits):
    for split, greys in splits.items():
        for grey, name in greys.items():
            put(root / split / name / f"{grey}.png", png(grey))


def test_class_folders_may_lie_in_data(root):
    class_folders(root / "data", train=TRAIN, dev=TEST)
    assert ours(root) == theirs(root) == [TRAIN, TEST]


@pytest.mark.parametrize("stray", ["features.parquet", "train/classes.csv", "dog/notes.jsonl"])
def test_stray_tables_leave_class_folders_alone(root, stray):
    class_folders(root, train=TRAIN, test=TEST)
    put(root / stray, "?")
    assert ours(root) == [TRAIN, TEST]


@pytest.mark.parametrize("folder", ["test", "test/unknown", "test/images"])
def test_a_test_folder_without_classes_gives_way_to_validation(root, folder):
    class_folders(root, train=TRAIN, val=TEST)
    put(root / folder / "20.png", png(20))
    with pytest.warns(UserWarning, match="has no labels: testing on its val split"):
        assert ours(root) == [TRAIN, TEST]
