import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csgraph

from univfast.data import Hierarchy

PETS = {
    "beagle": "hound",
    "hound": "dog",
    "poodle": "dog",
    "dog": ["canine", "pet"],
    "canine": "mammal",
    "mammal": "animal",
    "pet": "animal",
    "newt": "animal",
    "stone": None,
}
MARKS = {"dog": "basic", "animal": "superordinate"}


def test_ancestors_come_nearest_first_and_depth_takes_the_longest_way():
    pets = Hierarchy(PETS)
    assert list(pets.classes) == ["beagle", "poodle", "newt", "stone"]
    assert pets.ancestors("beagle") == ["hound", "dog", "canine", "pet", "animal", "mammal"]
    assert [pets.depth(name) for name in ("animal", "pet", "dog", "beagle")] == [0, 1, 3, 5]
    assert [pets.at_depth("poodle", d) for d in range(6)] == [
        *("animal", "pet", "canine", "dog", "poodle", "poodle")
    ]
    assert [pets.at_height("poodle", h) for h in range(6)] == [
        *("poodle", "dog", "canine", "mammal", "animal", "animal")
    ]


def test_marked_levels():
    pets = Hierarchy(PETS, MARKS)
    assert [pets.at_level(c, "basic") for c in pets.classes] == ["dog", "dog", "newt", "stone"]
    assert [pets.at_level(c, "superordinate") for c in pets.classes] == [*["animal"] * 3, "stone"]
    assert [pets.level(name) for name in ("hound", "dog", "newt", "mammal")] == [
        *("subordinate", "basic", "basic", "superordinate")
    ]


def test_without_marks_roots_are_superordinate_and_their_children_basic():
    things = Hierarchy({"beagle": "dog", "dog": "animal", "bus": "vehicle"})
    assert [things.at_level(c, "basic") for c in things.classes] == ["dog", "bus"]
    assert [things.at_level(c, "superordinate") for c in things.classes] == ["animal", "vehicle"]


@given(st.sets(st.tuples(st.integers(0, 7), st.integers(0, 7)), max_size=12))
def test_any_graph_agrees_with_scipy(links):
    matrix = [[int((a, b) in links) for b in range(8)] for a in range(8)]
    parents = {str(a): [str(b) for b in range(8) if (a, b) in links] for a in range(8)}
    steps = csgraph.shortest_path(csgraph.csgraph_from_dense(matrix))
    if any(steps[b, a] < 8 for a, b in links):
        with pytest.raises(ValueError, match="cycle"):
            Hierarchy(parents)
        return
    graph = Hierarchy(parents)
    for a in range(8):
        above = sorted((steps[a, b], str(b)) for b in range(8) if 0 < steps[a, b] < 8)
        assert graph.ancestors(str(a)) == [name for _, name in above]
        depth = graph.depth(str(a))
        for d in range(depth + 1):
            assert graph.depth(graph.at_depth(str(a), d)) == d
            assert graph.depth(graph.at_height(str(a), d)) == depth - d


def test_a_long_chain_needs_no_recursion():
    assert Hierarchy({str(n): str(n + 1) for n in range(5000)}).depth("0") == 5000


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Hierarchy({"a": "b", "b": "c", "c": "a"}), ValueError, "a is a b is a c is a a"),
        (lambda: Hierarchy({}), ValueError, "at least one"),
        (lambda: Hierarchy("pets.csv"), TypeError, "from_csv"),
        (lambda: Hierarchy({"a": float("nan")}), TypeError, "strings"),
        (lambda: Hierarchy(PETS, {"cat": "basic"}), ValueError, "'cat' is not in"),
        (lambda: Hierarchy(PETS, {"dog": "middle"}), ValueError, "'middle'"),
        (lambda: Hierarchy(PETS).depth("cat"), ValueError, "'cat' is not in"),
        (lambda: Hierarchy(PETS).at_depth("dog", -1), ValueError, "depth"),
        (lambda: Hierarchy(PETS).at_level("dog", "top"), ValueError, "level"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "text",
    [
        "class,parent,level\nbeagle,dog,\ndog,animal,basic\nanimal,,superordinate\nnewt,animal,\n",
        "id,name,parent\n1,beagle,dog\n2,dog,animal\n3,newt,animal\n",
        "child,parent\nbeagle,dog\ndog,animal\nnewt,animal\n",
        "class,basic,superordinate\nbeagle,dog,animal\nnewt,newt,animal\n",
        "superordinate,basic,class,notes\nanimal,dog,beagle,loud\nanimal,,newt,\n",
        "label,genus,kingdom\nbeagle,dog,animal\nnewt,,animal",
        "\ufeffPets;;\r\nClass;Basic;Superordinate\r\n beagle ;dog;animal\r\nnewt;;animal\r\n\r\n",
    ],
)
def test_every_form_of_table_gives_the_same_hierarchy(tmp_path, text):
    (tmp_path / "pets.csv").write_bytes(text.encode())
    pets = Hierarchy.from_csv(tmp_path / "pets.csv")
    assert list(pets.classes) == ["beagle", "newt"]
    assert {node: (pets.parents(node), pets.level(node)) for node in pets.nodes} == {
        "beagle": (["dog"], "subordinate"),
        "dog": (["animal"], "basic"),
        "newt": (["animal"], "basic"),
        "animal": ([], "superordinate"),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("class,parent\na,b\nb,a\n", "pets.csv: the hierarchy has a cycle"),
        ("class,parent\n,b\n", "line 2: the class is empty"),
        ("id,name,parent\n1,animal,\n2,dog,1\n", "'parent' must hold names, not ids"),
        ("id,name,parent_id\n1,animal,\n2,dog,1\n", "'parent_id' must hold names, not ids"),
        ("kingdom,class,species\na,bird,duck\na,bird,crow\n", "'species' has more names than"),
        ("class,parent\na,dog\nb,Dog\n", "line 3: 'Dog' is spelt 'dog' above"),
        ("kind,parent\na,b\n", "needs a column class"),
        ("id,class\n1,b\n", "needs a column 'parent'"),
        ("class,basic,superordinate\na,b,c\nd,c,e\n", "line 3: 'c' is basic here"),
        ('class,parent\na,"b\nc,d\n', "quote left open"),
    ],
)
def test_a_bad_table_says_where(tmp_path, text, message):
    (tmp_path / "pets.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        Hierarchy.from_csv(tmp_path / "pets.csv")
