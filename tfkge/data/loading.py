"""Loads a graph from any source. The readers are imported lazily, as they need pyarrow."""

import dataclasses
import difflib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfkge.data.catalogue import CATALOGUE, fetch_dataset, fetch_features, find_catalogue_name
from tfkge.data.graph import PARTS, SPLITS, Graph, is_saved_graph, make_empty_triples
from tfkge.data.notices import Notices, format_count
from tfkge.data.options import (
    FeatureOptions,
    ReadOptions,
    SplitOptions,
    get_overrides,
    validate_date_order,
    validate_options,
)
from tfkge.data.splitting import distribute_negatives, draw_splits
from tfkge.data.vocabulary import Vocabulary
from tfkge.utils.errors import Message, ParameterError, UserError
from tfkge.utils.settings import takes_settings, validate_setting_names


@takes_settings(ReadOptions, FeatureOptions, SplitOptions)
def load_graph(source: Any, **options: Any) -> Graph:
    """Reads a graph, and holds out valid and test triples if it has none.

    An option that cannot apply to the source is rejected.

    Args:
        source: a catalogue name; a file; a directory or archive of tables; a pandas, Polars or
            Arrow table, or a dictionary of columns; a NetworkX or rdflib graph; an iterable of
            (head, relation, tail); a dictionary of "train", "valid" and "test", each a path or in
            memory; or a `Graph` or run directory, which keeps its splits by default.
        **options: the fields of `ReadOptions`, `FeatureOptions` and `SplitOptions`.

    Returns:
        The graph, with its triples as int32 `[n, 3]` and its `notices` of what was dropped.

    Example:
        >>> graph = tfkge.load_graph({
        ...     "train": [("oak", "grows_in", "wood"), ("fern", "grows_in", "marsh")],
        ...     "test": [("fern", "grows_in", "wood")],
        ... }, valid_fraction=0)
        >>> graph.entities.labels
        ['oak', 'wood', 'fern', 'marsh']
        >>> graph.test.tolist()
        [[2, 0, 1]]
    """
    validate_setting_names(options, ReadOptions, FeatureOptions, SplitOptions)
    return build_graph(source, {name: x for name, x in options.items() if x is not None})


def build_graph(
    source: Any,
    settings: dict[str, Any],
    earlier: Graph | None = None,
    reconcile: Callable[[Graph], Graph] | None = None,
) -> Graph:
    """Reads and splits a source, and then adds the entity features, which so change no split.

    Args:
        source: as for `load_graph`.
        settings: the fields of the three groups of options. Others are ignored.
        earlier: the graph of a warm start, whose features and relations are kept.
        reconcile: transforms the graph before the features are added.
    """
    reading, options = ReadOptions.take(settings), FeatureOptions.take(settings)
    splitting = SplitOptions.take(settings)
    catalogue_table = options.has_keyword("catalogue") and fetch_features(
        _get_catalogue_name(source)
    )

    from tfkge.data.readers import attributes, feature_tables, features

    collector = attributes.AttributeCollector(options, earlier.relations.labels if earlier else ())
    unsplit = read_unsplit(source, reading, attributes=collector)
    graph = unsplit.split(splitting)
    if reading.skip_unknown and unsplit.saved and graph is not unsplit.saved:
        graph = features.inherit_features(graph, unsplit.saved)  # its entities without facts
    graph = reconcile(graph) if reconcile else graph
    if not collector.is_enabled:
        graph = dataclasses.replace(graph, features=None) if graph.features else graph
    elif earlier:
        graph = features.inherit_features(graph, earlier)
    tables, notices = collector.tables, Notices(graph.notices)
    if catalogue_table:
        table = feature_tables.read_table(catalogue_table, ReadOptions(quoting=False), notices)
        tables.append(table.take(np.flatnonzero(graph.entities.exact_ids(table.labels) >= 0)))
    elif options.has_table():
        arguments = reading, notices, graph.entities, options.entity_sheet
        tables.append(feature_tables.read_table(options.entity_features, *arguments))
    if options.entity_vectors is not None:
        tables.append(feature_tables.read_vectors(options.entity_vectors))
    graph = features.attach_tables(graph, tables, options, reading, notices)
    if not (tables and graph.features and graph.features.select("date")):
        validate_date_order(reading)
    return dataclasses.replace(graph, notices=tuple(notices.messages)) if tables else graph


class Unsplit(NamedTuple):
    """A source as it was read, before anything is held out."""

    graph: Graph
    negatives: np.ndarray  # [n, 3] false triples that belong to no held-out split yet
    times: np.ndarray | None  # float64, for each row of `graph.train`
    notices: Notices
    saved: Graph | None = None  # the source, if it was split before
    skip_unknown: bool = False

    def split(self, options: SplitOptions) -> Graph:
        graph, negatives, times, notices, saved, skip_unknown = self
        overrides, stored = get_overrides(options), graph.split_options or SplitOptions()
        if not saved or not overrides.items() <= stored.as_dict().items():
            has_own_splits = len(graph.valid) and len(graph.test) and not graph.drawn
            if has_own_splits and list(overrides) == ["split_seed"] and not len(negatives):
                raise ParameterError(
                    "{split_seed} has nothing to draw, as the dataset has its own valid and test. "
                    "Omit it, or draw new splits with {valid_fraction} and {test_fraction}."
                )
            graph = draw_splits(graph, options, notices, anew=graph.drawn, times=times)
            graph = distribute_negatives(graph, negatives, options, notices)
            if not skip_unknown:
                _report_unseen(graph, notices)
        if skip_unknown:
            graph = (
                Unsplit(graph, make_empty_triples(), None, notices).select(*_find_seen(graph)).graph
            )
        if graph is saved:
            return graph
        return dataclasses.replace(graph, notices=tuple(notices.messages))

    def select(self, entity_mask: np.ndarray, relation_mask: np.ndarray) -> "Unsplit":
        """Drops the labels that the masks exclude, with their triples."""
        graph, masks = self.graph, (entity_mask, relation_mask, entity_mask)
        if entity_mask.all() and relation_mask.all():
            return self
        new_ids = [np.cumsum(mask, dtype=np.int32) - 1 for mask in masks]
        parts, keep = {name: graph.split(name) for name in PARTS} | {"": self.negatives}, {}
        for name, triples in parts.items():
            keep[name] = np.all([masks[i][triples[:, i]] for i in range(3)], axis=0)
            parts[name] = np.stack([new_ids[i][triples[keep[name], i]] for i in range(3)], axis=1)
        is_kept = np.concatenate([keep[name] for name in SPLITS])
        count = format_count(np.sum(~is_kept), "triple")
        if not is_kept.any():
            raise UserError(f"Each of the {count} has an unknown entity or relation.")
        self.notices.warn(f"Skipped {count} with an unknown entity or relation.")
        negatives, changes = parts.pop(""), dict[str, Any](parts)
        changes["entities"] = graph.entities.select(entity_mask)
        changes["features"] = graph.features and graph.features.take(np.flatnonzero(entity_mask))
        changes["relations"] = graph.relations.select(relation_mask)
        changes["weights"] = None if graph.weights is None else graph.weights[is_kept]
        times = None if self.times is None else self.times[keep["train"]]
        graph = dataclasses.replace(graph, **changes)
        return self._replace(graph=graph, negatives=negatives, times=times)


def read_unsplit(
    source: Any,
    options: ReadOptions,
    relations: Sequence[str] | None = None,
    entities: Vocabulary | None = None,
    attributes: Any = None,
) -> Unsplit:
    """Reads a source. `relations` and `entities` are those of the model that it is read for.

    `attributes` is the `AttributeCollector` that receives any features of the source.
    """
    saved = _load_saved_graph(source)
    notices = Notices(saved.notices if saved else ())
    reading = dataclasses.replace(options, skip_unknown=False)
    result = Unsplit(
        *_read(saved or source, reading, notices, relations, attributes), notices, saved
    )
    if not (options.skip_unknown and entities and relations):
        return result._replace(skip_unknown=options.skip_unknown)
    is_known = Vocabulary(relations).exact_ids(result.graph.relations) >= 0
    return result.select(entities.exact_ids(result.graph.entities) >= 0, is_known)


def read_graph(
    source: Any, options: ReadOptions, notices: Notices, features: FeatureOptions | None = None
) -> Graph:
    """Reads a source's distinct triples, in its own splits and order, and holds nothing out."""
    from tfkge.data.readers.attributes import AttributeCollector

    attributes = AttributeCollector(features or FeatureOptions())
    source = _load_saved_graph(source) or source
    graph, negatives, _ = _read(source, options, notices, attributes=attributes)
    return distribute_negatives(graph, negatives, SplitOptions(), notices)


def _read(
    source: Any,
    options: ReadOptions,
    notices: Notices,
    relations: Sequence[str] | None = None,
    attributes: Any = None,
) -> tuple[Graph, np.ndarray, np.ndarray | None]:
    applicable = {"names", "encoding"} if options.names else set()
    applicable |= attributes.options.get_shared_options() if attributes else set()
    if isinstance(source, Graph):
        validate_options(options, applicable, "a graph or a run directory, which is already read")
        graph, negatives, times = source, make_empty_triples(), None
    elif name := _get_catalogue_name(source):
        validate_options(options, applicable, f"the catalogue's {name}, whose format is known")
        if Path(source).exists():
            notices.warn(f"Read the catalogue's {name}. For your own of that name, give ./{name}.")
        paths = fetch_dataset(name)
        files = {path.stem: path for path in paths} if paths[1:] else paths[0]
        known_format = ReadOptions(header=bool(CATALOGUE[name].build), columns=("1", "2", "3"))
        graph, negatives, times = read_source(files, known_format, notices)
    else:
        graph, negatives, times = read_source(source, options, notices, relations, attributes)
    if attributes:
        attributes.finish(graph.entities, graph.relations, notices)
    if options.names:
        from tfkge.data.readers.names import add_names

        graph = add_names(graph, Path(options.names).expanduser(), options.encoding, notices)
    return graph, negatives, times


def read_source(
    source: Any,
    options: ReadOptions,
    notices: Notices,
    relations: Sequence[str] | None = None,
    attributes: Any = None,
) -> tuple[Graph, np.ndarray, np.ndarray | None]:
    """Reads files or data in memory, and returns the first three fields of `Unsplit`."""
    from tfkge.data.readers import dataset, feature_tables, parts, table

    if isinstance(source, str | os.PathLike):
        _validate_path(source)
    if not attributes:
        validate_date_order(options)
    context = table.ReadContext(options, notices, relations, attributes=attributes)
    with parts.open_parts(source, context) as tables:
        graph, negatives, times = dataset.read_parts(tables, context)
        for file in attributes.node_files if attributes else ():
            if nodes := feature_tables.read_node_table(file, options, notices, graph.entities):
                attributes.tables.append(nodes)
    return graph, negatives, times


def _load_saved_graph(source: Any) -> Graph | None:
    """Returns `source` if it is a graph, or loads it from a run directory or a saved file."""
    if not isinstance(source, str | os.PathLike) or not source or _get_catalogue_name(source):
        return source if isinstance(source, Graph) else None
    path = Path(source).expanduser()
    file = path / "graph.zip" if path.is_dir() else path
    is_run = (path / "run.json").is_file() and file.exists()
    is_saved = file.suffix == ".zip" and is_saved_graph(file)
    return Graph.load(file) if is_run or is_saved else None


def _get_catalogue_name(source: Any) -> str | None:
    """Prefers an exact catalogue name to a path, and a path to a variant such as WN18RR."""
    if not isinstance(source, str) or (source not in CATALOGUE and Path(source).exists()):
        return None
    return find_catalogue_name(source)


def _validate_path(source: str | os.PathLike) -> None:
    path = Path(source).expanduser()
    if not source or not path.exists():
        siblings = map(str, path.parent.glob("*"))
        nearest = difflib.get_close_matches(str(source), [*CATALOGUE, *siblings], 1, cutoff=0.75)
        raise UserError(
            f"{str(source)!r} is no file, directory or catalogue name ({', '.join(CATALOGUE)})."
            + "".join(f" Did you mean {match!r}?" for match in nearest)
        )


def _find_seen(graph: Graph) -> tuple[np.ndarray, np.ndarray]:
    """Returns masks of the entities and of the relations that occur in training."""
    entities, relations = np.zeros(len(graph.entities), bool), np.zeros(len(graph.relations), bool)
    entities[graph.train[:, ::2]] = relations[graph.train[:, 1]] = True
    return entities, relations


def _report_unseen(graph: Graph, notices: Notices) -> None:
    kinds = {"an entity": [0, 2], "a relation": [1]}
    for (kind, columns), is_seen in zip(kinds.items(), _find_seen(graph), strict=True):
        counts = {x: np.sum(~is_seen[graph.split(x)[:, columns]].all(1)) for x in SPLITS[1:]}
        if amounts := " and ".join(f"{n:,} in {name}" for name, n in counts.items() if n):
            template = "Triples with {} that is absent from training: {}. They count in the "
            notices.info(Message(template + "metrics, unless {skip_unknown=true}.", kind, amounts))
