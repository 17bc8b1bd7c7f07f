"""Recognizes the roles of columns from their names."""

import itertools
import re
from collections.abc import Collection, Sequence

from tfkge.data.options import ReadOptions

# These head, relation and tail columns take precedence over any property with a similar name.
NEO4J_APOC = ("_start", "_type", "_end")
_KNOWN_LAYOUTS = (
    NEO4J_APOC,
    (r".*:start_id(\(.*\))?", r".*:type", r".*:end_id(\(.*\))?"),  # neo4j-admin import
    ("subject", "predicate", "object"),  # KGX, where "relation" is an optional annotation
    ("s", "p", "o"),
    ("h", "r", "t"),
)
# Names of one rank are equally likely, and more likely than the next: "start" may be a date.
_END_RANKS = (
    "head/tail subject/object subj/obj entity1/entity2 node1/node2 participanta/participantb",
    "source/target source/destination src/dst src/tgt src/dest from/to",
    "start/end e1/e2 sub/obj h/t s/o",
)
_RELATION_RANKS = (
    "relation predicate pred relationship rel property metaedge",
    "interaction edge link type label",
    "r p",
)
_SUFFIXES = ("", "id", "entity", "node", "nodeid", "entityid", "name", "label", "type")
_PAIRS: list[tuple] = [(i, *x.split("/")) for i, row in enumerate(_END_RANKS) for x in row.split()]
_RELATIONS = {
    stem + suffix: (rank, stem, order)
    for rank, row in enumerate(_RELATION_RANKS)
    for stem in row.split()
    for order, suffix in enumerate(_SUFFIXES)
}
_MEASURE = re.compile(
    r"(edge|combined)?(weight|rating|score|confidence|prob|probability|strength|count|sign)s?"
    r"|timestamp|time"
)
# Neo4j's "name:START_ID(Space)" and "since:int", and RecBole's "head_id:token".
_ANNOTATION = re.compile(
    r"^.*:(?=start_id|end_id|type$)|:(token|float|int|long|double|boolean|string)(_seq)?$|\(.*\)$"
)
_ID_NAME = re.compile(r"(?i:user|item|.+[_ ]id(:token)?)|.*[a-z]I[dD]")
NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
SPLIT_PATTERNS = {
    "train": "train|training|trn",
    "valid": "val|valid|validation|dev|eval|evaluation",
    "test": "test|testing|tst",
}
SPLIT_COLUMN = re.compile("(data)?split(name)?|(sub|data)?set")


def normalize_name(name: str) -> str:
    """Removes case, punctuation and a tool's annotation from a column's name."""
    return re.sub(r"[\W_]", "", _ANNOTATION.sub("", name.strip().casefold()))


def parse_split(word: str) -> str | None:
    return next((name for name, p in SPLIT_PATTERNS.items() if re.fullmatch(p, word, re.I)), None)


def find_columns(header: Sequence[str], name: str) -> list[int]:
    name, cells = name.strip().casefold(), [cell.strip().casefold() for cell in header]
    exact = [index for index, cell in enumerate(cells) if cell == name]
    return exact or [i for i, cell in enumerate(cells) if _ANNOTATION.sub("", cell) == name]


def is_header(row: Sequence[str], below: Sequence[Sequence[str]], options: ReadOptions) -> bool:
    """Checks whether `row` has the names that `options` select, or else familiar names."""
    if len(filled := [cell for cell in row if cell]) < 2:
        return False
    selected = (*(options.columns or ()), options.entity_column)
    if names := [name for name in selected if name and not name.strip().isdecimal()]:
        return all(find_columns(row, name) for name in names)
    names = [name for name in options.get_value_columns() if not name.isdecimal()]
    if is_node_header(row) or any(find_columns(row, name) for name in names):
        return True
    if ends := find_end_candidates(row):
        head, tail = ends[0]
        may_be_fact = (len(filled) == 3 and tail - head == 2) or len(row[head]) == 1
        # Above "node3" or "e7", the cell "node1" or "e1" is a label.
        is_label = row[head][-1].isdecimal() and any(
            other != row and re.fullmatch(re.escape(row[head][:-1]) + r"\d+", other[head])
            for other in below
            if other[head:]
        )
        if not is_label and (find_relation_candidates(row) or not may_be_fact):
            return True
    if len(filled) == 2 and all(map(_ID_NAME.fullmatch, filled)):
        return not any(_ID_NAME.fullmatch(cell) for other in below[:1] for cell in other)
    return any(is_measure(x, [r[i] for r in below if r[i:] and r[i]]) for i, x in enumerate(row))


def is_node_header(header: Sequence[str]) -> bool:
    """Checks for the header of a node file of neo4j-admin import."""
    has_id = any(re.fullmatch(r"\w*:ID(\(.*\))?", cell) for cell in header)
    return has_id and not find_end_candidates(header)


def match_known_layout(header: Sequence[str]) -> list[int] | None:
    for layout in _KNOWN_LAYOUTS:
        matches = [[i for i, x in enumerate(header) if re.fullmatch(p, x, re.I)] for p in layout]
        if all(len(indices) == 1 for indices in matches):
            return [indices[0] for indices in matches]
    return None


def find_end_candidates(header: Sequence[str]) -> list[tuple[int, int]]:
    """Finds the likeliest head and tail columns: a pair of names with the same suffix."""
    index = {normalize_name(cell): i for i, cell in reversed(list(enumerate(header)))}
    keys: dict[tuple[int, int], tuple] = {}
    for (rank, head, tail), suffix in itertools.product(_PAIRS, _SUFFIXES):
        if head + suffix in index and tail + suffix in index:
            keys[index[head + suffix], index[tail + suffix]] = (suffix == "type", rank, head, tail)
    if all(is_type for is_type, *_ in keys.values()):  # a mixed pair, as "subject" and "target"
        heads = {index.get(head + suffix) for _, head, _ in _PAIRS for suffix in _SUFFIXES[:-1]}
        tails = {index.get(tail + suffix) for _, _, tail in _PAIRS for suffix in _SUFFIXES[:-1]}
        mixed = itertools.product(heads, tails)
        return sorted((h, t) for h, t in mixed if h is not None and t is not None) or list(keys)
    best = min(key[:2] for key in keys.values())
    # "head_id" and "head_name" identify the same entity, so the first suffix is enough.
    return sorted({key: ends for ends, key in reversed(keys.items()) if key[:2] == best}.values())


def is_head_name(name: str) -> bool:
    stem = normalize_name(name).removesuffix("id")
    return any(stem == head != "source" for rank, head, _ in _PAIRS if rank < 2)


def find_relation_candidates(header: Sequence[str], max_rank: int = 2) -> list[int]:
    names = enumerate(map(normalize_name, header))
    return [i for i, name in names if name in _RELATIONS and _RELATIONS[name][0] <= max_rank]


def select_best_relations(header: Sequence[str], candidates: Sequence[int]) -> list[int]:
    """Keeps the candidates of the best rank, one for each stem."""
    ranked = sorted((_RELATIONS[normalize_name(header[index])], index) for index in candidates)
    return sorted({key[1]: i for key, i in reversed(ranked) if key[0] == ranked[0][0][0]}.values())


def find_entity_types(header: Sequence[str], ends: Sequence[int]) -> list[int] | list[str] | None:
    """Finds the type columns of head and tail, as head_type, or two types in their names."""
    names, cells = list(map(normalize_name, header)), [header[end] for end in ends]
    stems = [re.sub("(id|index|name)$", "", names[end]) for end in ends]
    for suffix in ("type", "category", "kind"):
        if all(stem + suffix in names for stem in stems):
            return [names.index(stem + suffix) for stem in stems]
    if len(spaces := re.findall(r"_ID\((.+?)\)", " ".join(cells), re.I)) == 2:  # Neo4j's id spaces
        return spaces
    if all(map(_ID_NAME.fullmatch, cells)) and not find_end_candidates(cells):
        return [stem.rstrip("0123456789") for stem in stems]
    return None


def is_measure(name: str, values: Collection[str]) -> bool:
    return bool(_MEASURE.fullmatch(normalize_name(name))) and are_numbers(values)


def are_numbers(values: Collection[str]) -> bool:
    return bool(values) and all(re.fullmatch(NUMBER, value.replace(",", ".")) for value in values)
