"""WordNet's nouns through NLTK, from a corpus that is already on the machine."""

import functools
import io
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import nltk.data
from nltk.corpus.reader.wordnet import NOUN, Synset, WordNetCorpusReader, WordNetError

from univfast.data.semantics.wordnet_levels import mark_levels

DEBIAN_FOLDER = Path("/usr/share/wordnet")
_LEXICOGRAPHER_FILES = 45
_MOST_REPORTED = 25


class _Nouns(WordNetCorpusReader):
    """NLTK's reader, less the parts that take most of its time to load or that Debian lacks."""

    def open(self, file: str) -> Any:
        if file == "lexnames":  # Only `Synset.lexname` shows these names.
            return io.StringIO("".join(f"{n} {n} 0\n" for n in range(_LEXICOGRAPHER_FILES)))
        if file in ("index.adj", "index.adv", "index.verb", "data.adj"):
            return io.StringIO()
        return super().open(file)

    def map_wn(self, version: str = "wordnet") -> None:
        """Only other languages need the map between versions."""


@functools.cache
def load_wordnet() -> WordNetCorpusReader:
    """Open NLTK's corpus, unpacked or zipped, or else Debian's. Nothing is downloaded."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The multilingual functions")
        return _Nouns(_find_corpus(), None)


def wordnet_graph(
    classes: Iterable[str], senses: Mapping[str, str]
) -> tuple[dict[str, list[str]], dict[str, str], dict[str, str]]:
    """Return the parents and levels of all nouns at or above `classes`, and each class's noun."""
    if isinstance(classes, str):
        raise TypeError(f"classes must be a list of names or ids, got the string {classes!r}")
    synsets = _resolve(classes, senses)
    parents: dict[Synset, list[Synset]] = {}
    waiting = list(synsets.values())
    while waiting:
        if (synset := waiting.pop()) not in parents:
            parents[synset] = synset.hypernyms() + synset.instance_hypernyms()
            waiting += parents[synset]
    return (
        {synset.name(): [parent.name() for parent in above] for synset, above in parents.items()},
        mark_levels(load_wordnet(), parents),
        {name: synset.name() for name, synset in synsets.items()},
    )


def _find_corpus() -> Any:
    for resource in ("corpora/wordnet/", "corpora/wordnet.zip/wordnet/"):
        try:
            return nltk.data.find(resource)
        except LookupError:
            continue
    if not (DEBIAN_FOLDER / "data.noun").is_file():
        raise LookupError(
            "WordNet is not installed: run `python -m nltk.downloader wordnet`, "
            "or `apt install wordnet-base`"
        )
    nltk.data.path.append(str(DEBIAN_FOLDER))  # NLTK reads only the folders on this list.
    return str(DEBIAN_FOLDER)


def _resolve(classes: Iterable[str], senses: Mapping[str, str]) -> dict[str, Synset]:
    found = {name: _candidates(senses.get(name, name)) for name in classes}
    unclear = [name for name, candidates in found.items() if len(candidates) != 1]
    if not unclear:
        return {name: synset for name, (synset,) in found.items()}
    lines = ["not every class is one WordNet noun; pin each of these with senses={name: id}"]
    for name in unclear[:_MOST_REPORTED]:
        shown = f"{name!r}, pinned to {senses[name]!r}," if name in senses else repr(name)
        lines.append(f"{shown} {'is ambiguous:' if found[name] else 'is not a noun in WordNet'}")
        lines += [f"    {synset.name()}: {synset.definition()}" for synset in found[name]]
    if unclear[_MOST_REPORTED:]:
        lines.append(f"and also: {', '.join(unclear[_MOST_REPORTED:])}")
    raise ValueError("\n".join(lines))


def _candidates(name: str) -> list[Synset]:
    """The nouns that an id, a word, or a list of synonyms ("tench, Tinca tinca") may mean."""
    if not isinstance(name, str):
        raise TypeError(f"a class must be a name or an id such as 'n02084071', got {name!r}")
    wordnet, name = load_wordnet(), name.strip().lower()
    try:
        if re.fullmatch(r"n\d{8}", name):
            with warnings.catch_warnings(action="ignore"):  # NLTK warns, and returns None.
                synset = wordnet.synset_from_pos_and_offset(NOUN, int(name[1:]))
            return [synset] if synset else []
        if re.fullmatch(r".+\.n\.0*[1-9]\d*", name):
            return [wordnet.synset(name)]
    except WordNetError:
        return []
    first, *others = [_senses_of(word) for word in name.split(",")]
    return [synset for synset in first if all(synset in senses for senses in others)]


def _senses_of(word: str) -> list[Synset]:
    """The senses of the word as it is written, or failing that of its singular."""
    wordnet, word = load_wordnet(), "_".join(word.split())
    senses = wordnet.synsets(word, NOUN)
    exact = [synset for synset in senses if word in map(str.lower, synset.lemma_names())]
    return list(dict.fromkeys(exact or senses))
