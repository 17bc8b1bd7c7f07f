"""A small graph, and helpers that write it in any format and read it back as labels."""

import pytest

from tfkge.data import load_graph
from tfkge.utils.errors import UserError

FACTS = [
    ("oak", "grows_in", "wood"),
    ("fern", "grows_in", "wood"),
    ("reed", "grows_in", "marsh"),
    ("oak", "shelters", "owl"),
    ("reed", "shelters", "heron"),
    ("owl", "lives_in", "wood"),
    ("heron", "lives_in", "marsh"),
    ("fern", "grows_in", "marsh"),
]
FALSE_TRIPLES = [("oak", "grows_in", "marsh"), ("owl", "lives_in", "fern")]
ENTITIES = list(dict.fromkeys(end for fact in FACTS for end in fact[::2]))
RELATIONS = list(dict.fromkeys(fact[1] for fact in FACTS))


def format_rows(template, facts=FACTS):
    """Formats a line for each fact.

    {h}, {r} and {t} are labels and {H}, {R} and {T} ids; {i} counts from 0 and {n} from 1.
    """
    lines = []
    for i, (h, r, t) in enumerate(facts):
        ids = {"H": ENTITIES.index(h), "R": RELATIONS.index(r), "T": ENTITIES.index(t)}
        lines.append(template.format(h=h, r=r, t=t, i=i, n=i + 1, stars=i % 5 + 1, **ids) + "\n")
    return "".join(lines)


def write_source(directory, content, name="likes.csv"):
    """Writes text as a file and a dictionary of texts as a directory. Returns others as given."""
    if isinstance(content, str):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content, encoding="utf-8")
        return directory / name
    if isinstance(content, dict):
        for file, text in content.items():
            write_source(directory / "kg", text, file)
        return directory / "kg"
    return content


def get_triples(graph, *parts):
    """Returns the labels of the triples in `parts`, or of all facts."""
    entities, relations = graph.entities.labels, graph.relations.labels
    arrays = map(graph.split, parts or ("train", "valid", "test"))
    return [(entities[h], relations[r], entities[t]) for array in arrays for h, r, t in array]


def get_error(source, **options):
    with pytest.raises(UserError) as caught:
        load_graph(source, **options)
    return caught.value.args[0]
