import functools
import subprocess
import sys
import zipfile

import nltk
import pytest
from timm.data import ImageNetInfo

from univfast.data import Hierarchy
from univfast.data.semantics import wordnet as corpus


@pytest.fixture(scope="module")
def imagenet(wordnet):
    return Hierarchy.from_wordnet(ImageNetInfo().label_names())


@pytest.fixture
def nltk_data(tmp_path, monkeypatch):
    """An empty NLTK folder, no Debian corpus, and a downloader that fails the test."""
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    monkeypatch.setattr(corpus, "DEBIAN_FOLDER", tmp_path / "debian")
    monkeypatch.setattr(corpus, "load_wordnet", functools.cache(corpus.load_wordnet.__wrapped__))
    monkeypatch.setattr(nltk.downloader.Downloader, "incr_download", pytest.fail)
    (tmp_path / "corpora").mkdir(mode=0o700)
    return tmp_path / "corpora"


def test_a_missing_corpus_gives_one_line_and_no_download(nltk_data):
    with pytest.raises(LookupError, match=r"python -m nltk\.downloader wordnet") as raised:
        Hierarchy.from_wordnet(["dog.n.01"])
    assert "\n" not in str(raised.value)
    assert not list(nltk_data.iterdir())


@pytest.fixture(scope="module")
def files(wordnet):
    names = ["cntlist.rev", "data.noun", "index.noun", "adj.exc", "adv.exc", "noun.exc", "verb.exc"]
    return {name: wordnet.raw(name) for name in names}


@pytest.mark.parametrize("zipped", [False, True])
def test_both_forms_of_nltk_corpus_load(files, nltk_data, zipped):
    path = nltk_data / "wordnet.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in files.items():
            archive.writestr(f"wordnet/{name}", text)
    path.chmod(0o600)
    if not zipped:
        with zipfile.ZipFile(path) as archive:
            archive.extractall(nltk_data)
        path.unlink()
    assert Hierarchy.from_wordnet(["beagle"]).at_level("beagle", "basic") == "dog.n.01"
    assert str(nltk_data) in repr(corpus.load_wordnet().root)


def test_tables_need_no_nltk():
    code = (
        "import sys, univfast.data as d; d.Hierarchy({'a': 'b'}); sys.exit('nltk' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_ids_and_names_reach_the_same_nouns(wordnet):
    names = ["n02084071", "dog.n.01", "Canis familiaris", "dog, domestic dog", "dog", "beagles"]
    dogs = Hierarchy.from_wordnet(names, senses={"dog": "n02084071"})
    assert list(dogs.classes.values()) == [*["dog.n.01"] * 5, "beagle.n.01"]
    assert dogs.parents("dog") == ["canine.n.02", "domestic_animal.n.01"]
    assert dogs.depth("dog") == 13  # As in NLTK's WordNet how-to.


def test_unclear_names_are_all_reported_and_none_guessed(wordnet):
    names = ["crane", "beagle", "blorp", "n02084072", "dog.n.99", "dog.n.00", "bat", ""]
    with pytest.raises(ValueError, match="senses=") as raised:
        Hierarchy.from_wordnet(names, senses={"bat": "bat.v.01"})
    message = str(raised.value)
    assert "crane.n.04: lifts and moves heavy objects" in message
    assert "crane.n.05: large long-necked wading bird" in message
    assert message.count("is not a noun in WordNet") == 6
    assert "beagle" not in message


def test_imagenet_ids_mean_what_timm_says(wordnet, imagenet):
    info = ImageNetInfo()
    for label, node in imagenet.classes.items():
        synset = wordnet.synset(node)
        assert ", ".join(synset.lemma_names()).replace("_", " ") == (
            info.label_name_to_description(label)
        )
        assert imagenet.depth(label) == synset.max_depth()


def test_every_imagenet_class_has_both_levels(imagenet):
    basic = {imagenet.at_level(label, "basic") for label in imagenet.classes}
    broad = {imagenet.at_level(label, "superordinate") for label in imagenet.classes}
    assert len(basic) == pytest.approx(480, rel=0.2)  # MuCaLe-Net's count, made by people.
    assert 12 <= len(broad) <= 24
    assert {imagenet.level(node) for node in basic} == {"basic"}
    assert {imagenet.level(node) for node in broad} == {"superordinate"}
    for label in imagenet.classes:
        above = imagenet.ancestors(imagenet.at_level(label, "basic"))
        assert any(imagenet.level(node) == "superordinate" for node in above)


@pytest.mark.parametrize(
    ("noun", "basic", "superordinate"),
    [
        ("beagle.n.01", "dog.n.01", "animal.n.01"),
        ("ptarmigan.n.01", "bird.n.01", "animal.n.01"),
        ("sloth_bear.n.01", "bear.n.01", "animal.n.01"),
        ("zebra.n.01", "zebra.n.01", "animal.n.01"),
        ("sports_car.n.01", "car.n.01", "vehicle.n.01"),
        ("rocking_chair.n.01", "chair.n.01", "furniture.n.01"),
        ("acoustic_guitar.n.01", "guitar.n.01", "musical_instrument.n.01"),
        ("sombrero.n.02", "hat.n.01", "clothing.n.01"),
    ],
)
def test_levels_are_the_everyday_words_whatever_the_other_classes(
    imagenet, noun, basic, superordinate
):
    for hierarchy in (imagenet, Hierarchy.from_wordnet([noun])):
        assert hierarchy.at_level(noun, "basic") == basic
        assert hierarchy.at_level(noun, "superordinate") == superordinate
