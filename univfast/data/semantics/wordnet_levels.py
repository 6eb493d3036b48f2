"""Which WordNet nouns are basic (dog) and which superordinate (animal).

WordNet does not say, and depth does not tell. The superordinate nouns are listed here. Under
them, a noun is basic if it is a familiar single word, and none above it is more familiar.
The level of a noun does not depend on which other classes were asked for.
"""

import functools
from collections.abc import Mapping, Sequence

from nltk.corpus.reader.wordnet import Synset, WordNetCorpusReader

# fmt: off
# The deepest one counts, so the last row takes only what the others leave.
SUPERORDINATE = (
    "animal.n.01", "plant.n.02", "fungus.n.01", "person.n.01", "food.n.01", "food.n.02",
    "vehicle.n.01", "clothing.n.01", "furniture.n.01", "musical_instrument.n.01", "structure.n.01",
    "container.n.01", "covering.n.02", "device.n.01", "equipment.n.01", "implement.n.01",
    "geological_formation.n.01", "natural_object.n.01",
    "artifact.n.01", "organism.n.01", "physical_entity.n.01", "abstraction.n.06",
)
# Familiar words for things that share no shape.
TOO_BROAD = frozenset({
    "activity.n.01", "agent.n.03", "apparatus.n.01", "area.n.05", "associate.n.01", "barrier.n.01",
    "communication.n.02", "decoration.n.01", "drug.n.01", "event.n.01", "fabric.n.01", "fluid.n.01",
    "game.n.04", "garment.n.01", "instrument.n.01", "liquid.n.01", "location.n.01", "machine.n.01",
    "mammal.n.01", "material.n.01", "medium.n.01", "part.n.01", "part.n.02", "piece.n.01",
    "relation.n.01", "shape.n.02", "substance.n.01", "surface.n.01", "system.n.01", "tool.n.01",
    "transducer.n.01", "way.n.06", "weapon.n.01", "work.n.02",
})
# fmt: on
FAMILIAR = 5


def mark_levels(
    wordnet: WordNetCorpusReader, parents: Mapping[Synset, Sequence[Synset]]
) -> dict[str, str]:
    """Mark the nouns of a graph that holds all their ancestors."""
    paths = (path for name in SUPERORDINATE for path in wordnet.synset(name).hypernym_paths())
    excluded = TOO_BROAD | {synset.name() for path in paths for synset in path}

    @functools.cache
    def familiarity(synset: Synset) -> int:
        return 0 if synset.name() in excluded else _familiarity(synset)

    @functools.cache
    def best_above(synset: Synset) -> int:
        return max((max(familiarity(p), best_above(p)) for p in parents[synset]), default=0)

    levels = {}
    for synset in parents:
        if synset.name() in SUPERORDINATE:
            levels[synset.name()] = "superordinate"
        elif familiarity(synset) >= max(FAMILIAR, best_above(synset)):
            levels[synset.name()] = "basic"
    return levels


def _familiarity(synset: Synset) -> int:
    """Uses of the noun's first word in WordNet's tagged texts, plus its kinds named after it."""
    lemma = synset.lemmas()[0]
    if "_" in lemma.name():
        return 0
    suffix = f"_{lemma.name()}"
    kinds = sum(any(n.endswith(suffix) for n in kind.lemma_names()) for kind in synset.hyponyms())
    return lemma.count() + kinds
