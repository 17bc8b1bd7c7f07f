"""Lists a dataset's tables, with each one's format, split, relation name and id maps."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple
from urllib.parse import unquote

from tfkge.data.graph import PARTS
from tfkge.data.notices import format_count, format_row
from tfkge.data.readers import headers, rdf, text, values, workbook
from tfkge.data.readers.layout import Dialect
from tfkge.data.readers.sources import File, is_collection, open_members
from tfkge.data.readers.table import ReadContext
from tfkge.utils.errors import UserError, make_unknown_error


class Format(NamedTuple):
    name: str
    open: Callable  # (source, ReadContext) -> a context manager of a TextTable, or None if empty
    options: str


_TABULAR = (
    "columns relation_name entity_column list_separator weight_column truth_column time_column "
    "date_order where typed_ids skip_invalid_rows"
)
_TEXT_OPTIONS = f"{_TABULAR} header delimiter quoting encoding adjacency_list"
_TEXT = Format("delimited text", text.open_delimited, _TEXT_OPTIONS)
_FORMATS = {
    " .txt .tsv .csv .tab .del .kg .inter .edges .edgelist .triples .adjlist": _TEXT,
    ".parquet .pq": Format("Parquet", values.open_parquet, _TABULAR),
    ".nt .nq .ttl .trig .n3 .rdf .owl .jsonld": Format("RDF", rdf.open_rdf, "keep_literals"),
    ".sif": Format("SIF", text.open_sif, "encoding skip_invalid_rows"),
    ".jsonl .ndjson": Format("JSON lines", values.open_json_lines, f"{_TABULAR} header encoding"),
    ".xlsx .xlsm": Format("a workbook", workbook.open_workbook, f"{_TABULAR} header sheet"),
}
_FORMATS_BY_SUFFIX = {suffix: each for key, each in _FORMATS.items() for suffix in key.split(" ")}
# Such a file is usually derived from one beside it, which takes precedence.
_SECONDARY = (".del", ".kg", ".inter", ".edges", ".sif", ".jsonld", ".jsonl", ".ndjson", ".xlsx")
_UNSUPPORTED = {
    "its edges as a .csv table": ".graphml .gexf .gml .xgmml .gephi .cys .cx .dot .gv .mtx",
    "it as .xlsx or .csv": ".xls .xlsb .ods .numbers",
    "it as .csv, as .jsonl with one fact a line, or as .jsonld if it is JSON-LD": ".json",
    "it as Turtle (.ttl) or .csv": ".xml .obo .hdt .owx .ofn .omn",
    "it as .csv or .parquet": ".pkl .pickle .npy .npz .pt .h5 .mat .rds .rdata .feather .arrow .db"
    " .sqlite .html .yaml .yml .pdf .docx",
    "it unpacked, or as .gz or .zip": ".zst .7z .rar",
}

_FILLER = "triplet?s?|samples?|examples|edges|links|facts|set|data|dataset|split|pos|positives?|id"
_GLUED = rf"(?i:(?<![a-z])({'|'.join(headers.SPLIT_PATTERNS.values())})(?=({_FILLER})(?![a-z])))"
# "negative" and "false" also name relations, as in negative_regulation.csv.
_NEGATION, _WEAK_NEGATION = "neg|negs|negatives", "negative|negated|false"
_SHARD = re.compile(
    r"(?i)(^|[-_. ])((part|shard|chunk|batch|file|data|edges|triples)[-_.]?\d[-_.\d]*|part-\d{5}.*"
    r"|\d+[-_]of[-_]\d+(-[\da-f]+)?|0\d{2,4}|\d{6}_\d+|[\da-f]{32}(-\d+)?)(\.snappy)?$"
)
_IGNORED_PREFIXES = (".", "~$", "readme", "license", "licence")
_NODE_TABLE = re.compile(r"(.*[-_. ])?(nodes?|vertices)|entities")
_LABEL_TABLE = re.compile(
    r"(.*[-_. ])?(nodes?|vertices|vocab|id_?map(ping)?)|entities|names|labels|ids|mapping"
    r"|(.*_)?(?P<key>id|idx|index|entity|ent|relation|rel|node)(2|_to_)(?!(?P=key)$).+"
    r"|(entity|relation|node)_(ids?|names?|labels?|list|map|mapping|dict)|.+(2|_to_)(ids?|index)"
)
# For each library's training file: its columns, its two id maps, and the form of their lines.
_LABEL_FIRST, _ID_FIRST = r"(?P<label>.*\S)\s+(?P<id>\d+)", r"(?P<id>\d+)\s+(?P<label>.+)"
_ID_LAYOUTS = {
    "train2id.txt": ("1,3,2", "entity2id.txt", "relation2id.txt", _LABEL_FIRST),  # OpenKE
    "train.del": ("1,2,3", "entity_ids.del", "relation_ids.del", _ID_FIRST),  # LibKGE
    "numeric_triples.tsv": (None, "entity_to_id.tsv", "relation_to_id.tsv", _ID_FIRST),  # PyKEEN
}


class IdMap(NamedTuple):
    file_name: str
    labels: dict[str, str]


class Part(NamedTuple):
    """One table of a dataset."""

    source: Any  # a File, or data in memory
    split: str = "train"
    is_false: bool = False
    relation: str | None = None  # for a table of two columns
    columns: str | None = None  # where the directory's layout fixes them
    id_maps: tuple[IdMap | None, ...] = ()  # of entities and of relations
    partition: dict[str, str] = {}  # from directories named key=value


class _Name(NamedTuple):
    """What the name of a file or directory says about its content."""

    split: str | None
    is_false: bool
    words: tuple[str, ...]  # without the split, the negation, fillers and a shard number
    is_plain: bool  # only fillers follow the split
    key: str  # equal for the shards of one table


def get_format(source: Any) -> Format:
    """Takes a `File` or data in memory. A file with an unknown extension is text."""
    if isinstance(source, File):
        for remedy, suffixes in _UNSUPPORTED.items():
            if (suffix := source.suffix) in suffixes.split():
                raise UserError(f"{source.name}: {suffix} files are not read. Save {remedy}.")
        return _FORMATS_BY_SUFFIX.get(suffix, _TEXT)
    if values.is_frame(source):
        return Format("a DataFrame", values.open_frame, f"{_TABULAR} header")
    if hasattr(source, "namespace_manager"):
        return Format("an rdflib graph", rdf.open_rdflib_graph, "keep_literals")
    return Format("an iterable", values.open_iterable, f"{_TABULAR} header")


@contextlib.contextmanager
def open_parts(source: Any, context: ReadContext) -> Iterator[list[Part]]:
    """Lists the tables of a path, of a dictionary of splits, or of data in memory."""
    if isinstance(source, Mapping) and not _has_columns(source):
        yield _list_dictionary(source)
    elif not isinstance(source, str | os.PathLike):
        yield [Part(source)]
    elif is_collection(path := Path(source).expanduser()):
        with open_members(path, _is_table, _is_data_directory) as files:
            yield _list_collection(path, files, context)
    else:
        file = File.from_path(path)
        yield [Part(file, is_false=_parse_name(file.stem).is_false, relation=file.stem)]


def _has_columns(source: Mapping) -> bool:
    has_splits = any(headers.parse_split(str(key)) for key in source)
    are_columns = all(hasattr(x, "__len__") and not isinstance(x, str) for x in source.values())
    return len(source) > 1 and are_columns and not has_splits


def _list_dictionary(splits: Mapping[Any, Any]) -> list[Part]:
    parts: dict[tuple[str, bool], Any] = {}
    for key, source in splits.items():
        if not (split := headers.parse_split(name := str(key).removesuffix("_negatives"))):
            raise make_unknown_error("split", str(key), PARTS)
        if (split, name != key) in parts:
            raise UserError(f"The splits have two keys for {split}. Keep one.")
        if isinstance(source, str | os.PathLike):
            source = File.from_path(Path(source).expanduser())
        parts |= {} if source is None else {(split, name != key): source}
    if (train := parts.get(("train", False))) is None:
        raise UserError('The splits need a "train".')
    relation = None
    if isinstance(train, File):  # one relation for all: likes_train.csv or likes/train.csv
        directory = Path(train.name).resolve().parent.name
        relation = re.sub(r"(?i)(^|[-_. ])train(ing)?$", "", train.stem) or directory
    return [Part(source, split, is_false, relation) for (split, is_false), source in parts.items()]


def _list_collection(path: Path, files: list[File], context: ReadContext) -> list[Part]:
    options, attributes = context.options, context.attributes
    given = [options.names, *(attributes.options.get_paths() if attributes else ())]
    given_paths = {Path(name).expanduser().resolve() for name in given if name}
    files = [f for f in files if not _is_ignored(f) and Path(f.name).resolve() not in given_paths]
    tables, used = _attach_headers(list(filter(_is_table, files)), context)
    facts = [file for file in tables if not _is_label_table(file)] or tables
    if attributes and attributes.reads_node_tables:
        nodes = [f for f in tables if f not in facts and _NODE_TABLE.fullmatch(f.stem.lower())]
        attributes.node_files += nodes
        used |= {file.name for file in nodes}
    depth = len(Path(os.path.commonpath([str(f.path.parent) for f in facts] or ["."])).parts)
    names = {file: _parse_path(file, depth) for file in facts}
    splits = _assign_splits(path, names, context)
    root = _list_stems(path.absolute() / "_")[-2] if path.is_file() else path.resolve().name
    relations = {file: _get_relation_name(file, names[file]) for file in splits}
    train = {relations[f] for f in splits if splits[f] == "train" and not names[f].is_false}
    parts = []
    for file, split in splits.items():
        relation, name = relations[file], names[file]
        if len(train) == 1 and (name.split or not name.words):  # the splits share one relation
            relation = next(iter(train)) or root
        directories = file.path.parts[len(path.parts) : -1]
        pairs = (map(unquote, x.split("=", 1)) for x in directories if "=" in x)
        partition = {key: value.replace("__HIVE_DEFAULT_PARTITION__", "") for key, value in pairs}
        parts.append(Part(file, split, name.is_false, relation, partition=partition))
    parts = _attach_id_maps(parts, tables, context)
    used |= {file.name for file in splits} | {m.file_name for p in parts for m in p.id_maps if m}
    has_splits = any(name.split == "train" for name in names.values())
    if unread := [f.path.name for f in (tables if has_splits else files) if f.name not in used]:
        count = format_count(len(unread), "other file")
        context.notices.warn(f"Did not read {count}: {format_row(unread)}.")
    return parts


def _assign_splits(path: Path, names: dict[File, _Name], context: ReadContext) -> dict[File, str]:
    """Returns the split of each file to read. Clears it in `names` where it is a mere word."""
    true = {file: name for file, name in names.items() if not name.is_false}
    held_out = {name.words for name in true.values() if name.split in ("valid", "test")}
    is_all_splits = all(name.split for name in true.values())
    # train_station.csv is a relation, unless another split has the same words.
    train = {f: n for f, n in true.items() if n.split == "train"}
    train = {f: n for f, n in train.items() if n.is_plain or n.words in held_out or is_all_splits}
    if not train:
        stems = {(), *(name.words for name in true.values() if not name.split)}
        names |= {f: n._replace(split=None) for f, n in names.items() if n.words not in stems}
        splits = {file: name.split or "train" for file, name in names.items()}
        if not (pooled := [f.path.name for f in true if splits[f] == "train"]):
            raise UserError(f"{path} has no train file, such as train.txt, and no other table.")
        if len({name.key for name in names.values()}) > 1:
            context.notices.warn(f"{path} has no train file. Pooled for it: {format_row(pooled)}.")
        return splits
    splits = dict.fromkeys(_select_best("train", train, ()), "train")
    first = next(iter(splits))
    words, is_loose = names[first].words, not names[first].is_plain
    # The ids of OpenKE and LibKGE do not match the labels of a train.txt beside them.
    names = {f: n for f, n in names.items() if n.is_plain or n.words == words or is_loose}
    names = {f: n for f, n in names.items() if (f.suffix == ".del") == (first.suffix == ".del")}
    for split in ("valid", "test"):
        files = {f: n for f, n in names.items() if n.split == split and not n.is_false}
        files = {f: n for f, n in files.items() if ("2id" in f.stem) == ("2id" in first.stem)}
        splits |= dict.fromkeys(_select_best(split, files, words), split)
    return splits | {file: name.split or "train" for file, name in names.items() if name.is_false}


def _select_best(split: str, names: dict[File, _Name], train_words: tuple) -> list[File]:
    """Selects the shards of the table with the plainest name."""
    ranks = {}
    for file, name in names.items():
        is_other = name.words not in ((), train_words)
        is_exact = not is_other and headers.parse_split(Path(name.key).stem.replace("eval", ""))
        ranks[file] = (file.suffix in _SECONDARY, is_other, not name.is_plain, not is_exact)
    best_rank = min(ranks.values(), default=None)
    best = [file for file in names if ranks[file] == best_rank]
    if len(tables := {names[file].key: file.name for file in best}) > 1:
        raise UserError(
            f"Both {' and '.join([*tables.values()][:2])} could be the {split} file. Keep one, or "
            f"move all of them into a directory named {split}."
        )
    return best


def _parse_name(stem: str) -> _Name:
    key, is_partition, value = stem.partition("=")
    if is_partition:
        stem = value if headers.SPLIT_COLUMN.fullmatch(key.lower()) else ""
    stem = _SHARD.sub("", stem)
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|2(?=id)", " ", re.sub(_GLUED, r"\1 ", stem)).lower()
    tokens = re.findall(r"[^\W\d_]+|\d+", spaced)
    rest = [x for x in tokens if not re.fullmatch(f"{_NEGATION}|{_WEAK_NEGATION}", x)]
    words = [x for x in rest if not re.fullmatch(_FILLER, x)]
    indices = [index for index, word in enumerate(words) if headers.parse_split(word)]
    is_plain = indices[-1] == len(words) - 1 if indices else not words or rest[-1] != words[-1]
    split = headers.parse_split(words.pop(indices[-1])) if indices else None
    is_false = rest != tokens and (is_plain or any(re.fullmatch(_NEGATION, x) for x in tokens))
    return _Name(split, is_false, tuple(words), is_plain, stem.lower())


def _parse_path(file: File, depth: int) -> _Name:
    """Parses the component below `depth` that names a split most plainly, or else the last."""
    names = list(map(_parse_name, _list_stems(file.path)[depth:]))
    ranks = [(not name.split, bool(name.split and name.words), -i) for i, name in enumerate(names)]
    count = 1 - min(ranks)[2]
    key = "/".join(filter(None, [x.key for x in names[:count]])) + file.suffix * (not names[count:])
    return names[count - 1]._replace(is_false=any(name.is_false for name in names), key=key)


def _get_relation_name(file: File, name: _Name) -> str | None:
    """Names a relation after its file, or after the directory of a shard. A split gives None."""
    for stem in reversed(_list_stems(Path(file.path).absolute())):
        key, is_partition, value = stem.partition("=")
        if is_partition and headers.find_relation_candidates([key]):
            return unquote(value)
        if (name.split and _parse_name(stem)[:3:2] == name[:3:2]) or (
            name.is_false and not name.words
        ):
            return None
        if name.is_false:
            stem = re.sub(rf"(?i)(^|[-_. ])({_NEGATION}|{_WEAK_NEGATION})(?![a-z])", "", stem)
        if not is_partition and (stem := _SHARD.sub("", stem).strip("-_. " * name.is_false)):
            return stem
    return None


def _list_stems(path: PurePath) -> list[str]:
    """Lists a path's components without extensions, which Spark also gives to directories."""
    return [*(re.sub(r"(\.tar)?\.[a-z][a-z2]+$", "", x) for x in path.parent.parts), path.stem]


def _attach_headers(tables: list[File], context: ReadContext) -> tuple[list[File], set[str]]:
    """Gives roles.csv the line in roles_header.csv, as neo4j-admin import does."""
    lines, used = {}, set()
    for file in tables:
        if match := re.fullmatch(r"(?i)(.*?)[-_.]?headers?", file.stem):
            with text.open_text(file, context.options.encoding) as content:
                if len(sample := list(filter(str.strip, content.sample))) == 1:
                    lines[match[1]] = sample[0]
                    used.add(file.name)
    files = [file for file in tables if file.name not in used]
    prefixes = [max(filter(f.stem.startswith, lines), key=len, default=None) for f in files]
    return [
        f._replace(header_line=lines.get(p)) for f, p in zip(files, prefixes, strict=True)
    ], used


def _attach_id_maps(parts: list[Part], tables: list[File], context: ReadContext) -> list[Part]:
    if not (layout := _ID_LAYOUTS.get(parts[0].source.path.name.lower())):
        return parts
    columns, *file_names, pattern = layout
    read_map = functools.cache(lambda file: _read_id_map(file, pattern, context))

    def find_map(source: File, name: str) -> IdMap | None:
        files = [file for file in tables if file.path.name.lower() == name]
        files.sort(key=lambda file: file.path.parent != source.path.parent)
        return read_map(files[0]) if files else None

    maps = (tuple(find_map(part.source, name) for name in file_names) for part in parts)
    return [x._replace(columns=columns, id_maps=m) for x, m in zip(parts, maps, strict=True)]


def _read_id_map(file: File, pattern: str, context: ReadContext) -> IdMap:
    labels: dict[str, str] = {}
    seen, dialect = set(), Dialect("\0", is_quoted=file.suffix == ".tsv")
    with text.open_text(file, context.options.encoding) as content:
        for number, line in enumerate(map(str.strip, content.read_lines()), 1):
            if not line or (not labels and (line.isdecimal() or line == "id\tlabel")):
                continue
            match = re.fullmatch(pattern, line)
            if not match or match["id"] in labels or match["label"] in seen:
                problem = f"line {number}, is not a new label with a new id: {line!r:.100}"
                raise UserError(f"{file.name}, {problem}. Correct or remove it.")
            labels[match["id"]] = dialect.split(match["label"])[0]
            seen.add(match["label"])
    return IdMap(file.name, labels)


def _is_ignored(file: File) -> bool:
    name = file.path.name.lower()
    return name.startswith(_IGNORED_PREFIXES) or (name[0] == "_" and not file.suffix)  # _SUCCESS


def _is_table(file: File) -> bool:
    return file.suffix in _FORMATS_BY_SUFFIX and not _is_ignored(file)


def _is_label_table(file: File) -> bool:
    name = _parse_name(file.stem)
    return bool(_LABEL_TABLE.fullmatch(file.stem.lower()) and name.words and not name.split)


def _is_data_directory(name: str) -> bool:
    return "=" in name or bool(_parse_name(name).split)
