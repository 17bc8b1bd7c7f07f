"""`Predictor`, the interface by label to a trained model, and the functions that create one."""

import functools
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tfkge.data import Graph, Vocabulary, read_facts
from tfkge.data.notices import format_row
from tfkge.evaluation.results import Evaluation
from tfkge.exporting import ExportOptions, ExportReport, open_export
from tfkge.inference import discovery, evaluation, prediction, similarity
from tfkge.inference.approximate import ApproximateSearch
from tfkge.inference.candidate_filter import Candidates, is_observed, resolve_candidates
from tfkge.inference.columns import Predictions, make_score_columns, make_triple_columns
from tfkge.inference.new_facts import ExtendedModel
from tfkge.inference.options import ListLength, RankingOptions
from tfkge.inference.pipeline import CandidateFilter, Pipeline
from tfkge.inference.queries import BLANK, Queries, QueryRows, encode_queries, encode_query
from tfkge.serving.loaded_model import LoadedModel
from tfkge.storage import Run
from tfkge.storage.mapped_model import open_run_model
from tfkge.storage.run_model import RunModel
from tfkge.utils.errors import ParameterError, UserError
from tfkge.utils.settings import takes_settings
from tfkge.utils.tables import Table

if TYPE_CHECKING:
    from tfkge.models.link_model import LinkModel

Label = str | int  # a whole number stands for its digits

_FORMAT_BY_SUFFIX = {".tflite": "tflite", ".npz": "npz"}

_log = logging.getLogger(__name__)


def load(path: str | os.PathLike, *, held_out: bool = False) -> "Predictor":
    """Opens a trained model. A run or a `.tflite` file answers without TensorFlow.

    Args:
        path: a run directory, a SavedModel directory or a `.tflite` file.
        held_out: open a run as it was evaluated: with the weights from before any refit, and with
            only its training facts known, so that validation and test facts can be predicted.

    Returns:
        The model as it is now. Later changes to `path` do not affect it.

    Example:
        >>> tfkge.load(predictor.save("geo-run"))
        <Predictor of 2,285 entities, 8 relations>
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise UserError(
            f"{path} does not exist. Give a run directory, a SavedModel or a .tflite file."
        )
    run = Run(path)
    if not path.is_dir() or not (run.exists() or run.has_lost_manifest()):
        if held_out:
            raise ParameterError("{held_out=true} needs a run directory, and {} is not one.", path)
        return Predictor(open_export(path))
    model = open_run_model(Run.open(path), held_out)
    model.run.warn_if_unfinished()
    return Predictor(model)


def from_keras(
    model: "LinkModel", graph: Graph, *, evidence: bool = False, test: bool = True
) -> "Predictor":
    """Evaluates and calibrates a Keras model that you trained or loaded.

    Args:
        model: trained on `graph.train` alone. Its weights are copied.
        graph: the one that gave the model its ids.
        evidence: also fit a re-ranker on the graph's facts, which adds reasons.
        test: evaluate the test split too.

    Returns:
        A predictor with a temporary run directory, which `save` keeps.
    """
    from tfkge.workflows.conversion import import_model

    return Predictor(RunModel(import_model(model, graph, evidence, test), is_trained_here=True))


class Predictor:
    """A trained model, from `tfkge.fit`, `tfkge.load` or `tfkge.from_keras`.

    Entities and relations go by label, or by a readable name that only one of them has. Equal
    scores go in the vocabulary's order. The examples here use `predictor = tfkge.fit("geo")`.

    Args:
        model: an opened run or export.
    """

    def __init__(self, model: LoadedModel) -> None:
        if not isinstance(model, LoadedModel):
            raise UserError(
                f"Predictor takes no {type(model).__name__}. Use tfkge.load(path), or "
                "tfkge.from_keras(model, graph) for a LinkModel."
            )
        self._model, self._extension = model, ExtendedModel(model, model)
        self._search = ApproximateSearch(model)

    def __repr__(self) -> str:
        return f"<Predictor of {len(self.entities):,} entities, {len(self.relations):,} relations>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Predictor is not pickled. Use its save or export, and then tfkge.load.")

    @property
    def entities(self) -> Vocabulary:
        """Their `labels` and `names`, by id."""
        return self._model.entities

    @property
    def relations(self) -> Vocabulary:
        """Their `labels` and `names`, by id."""
        return self._model.relations

    @property
    def assumption(self) -> str | None:
        """What the probabilities mean; None if the model gives none."""
        return (self._model.calibration or {}).get("assumption")

    def predict(
        self,
        head: Label | None = None,
        relation: Label | None = None,
        tail: Label | None = None,
        *,
        top_k: int = 10,
        candidates: Candidates = None,
        include_known: bool = False,
        exclude_self: bool = False,
        evidence: bool = True,
        explain: bool = False,
        approximate: bool = False,
    ) -> Predictions:
        """Fills in the part of a triple that is left out. With all three, scores and ranks it.

        Args:
            head: an entity.
            relation: left out, the answers are the relations that could link the two, either way.
            tail: an entity.
            top_k: the maximum number of answers.
            candidates: the only answers allowed: a list of entities, a file with one on each
                line, or "observed" for those that the relation has had.
            include_known: keep the recorded facts among the answers.
            exclude_self: never answer with the query's own entity.
            evidence: False uses the embedding alone.
            explain: add the column `because`, the strongest paths of facts behind each answer.
            approximate: search an index of the run, which needs FAISS and may miss answers.

        Returns:
            A row for each answer, best first: `query`, `rank`, `head`, `relation`, `tail`,
            `score` and, if the model is calibrated, `probability`.

        Example:
            >>> predictor.predict("Lyon", "in_country", top_k=1, include_known=True)["tail"]
            ['France']
        """
        query = encode_query(self._model, head, None if relation == "" else relation, tail)
        pipeline = self._make_pipeline(query, evidence, approximate, candidates)
        options = _validate_top_k(top_k), candidates, include_known, exclude_self, explain
        return prediction.predict(pipeline, query, *options)

    def predict_many(
        self,
        queries: QueryRows,
        *,
        top_k: int = 10,
        candidates: Candidates = None,
        include_known: bool = False,
        exclude_self: bool = False,
        evidence: bool = True,
        explain: bool = False,
        approximate: bool = False,
        **reading: Any,
    ) -> Predictions:
        """Runs `predict` for many queries at once.

        Args:
            queries: a file, a DataFrame or a list of triples, with "?" or None for the unknown.
            top_k: the maximum number of answers to each.
            candidates: as for `predict`.
            include_known: as for `predict`.
            exclude_self: as for `predict`.
            evidence: as for `predict`.
            explain: as for `predict`.
            approximate: as for `predict`.
            **reading: how a file is read, such as `delimiter`.

        Returns:
            The rows of `predict`, numbered by `query`. A query that cannot be asked keeps its
            number, gets no rows, and is logged and listed in the result's `problems`.

        Example:
            >>> asked = [("Peru", "borders", "?"), ("?", "speaks", "Portuguese")]
            >>> predictor.predict_many(asked, top_k=2)["query"].tolist()
            [1, 1, 2, 2]
        """
        parsed = encode_queries(self._model, queries, **reading)
        for problem in parsed.problems:
            _log.warning(problem)
        pipeline = self._make_pipeline(parsed, evidence, approximate, candidates)
        options = _validate_top_k(top_k), candidates, include_known, exclude_self, explain
        return prediction.predict(pipeline, parsed, *options)

    def _make_pipeline(
        self, queries: Queries, evidence: bool, approximate: bool, candidates: Candidates
    ) -> Pipeline:
        if not approximate:
            return Pipeline(self._model, evidence)
        if len(queries.triples) and (queries.triples[:, ::2] != BLANK).all():
            raise ParameterError("{approximate=true} applies only to a query for a head or a tail.")
        return self._search.make_pipeline(evidence, candidates)

    def score(self, triples: QueryRows, *, evidence: bool = True, **reading: Any) -> Table:
        """Scores whole triples. An unknown name is an error.

        Args:
            triples: a file, a DataFrame or a list of (head, relation, tail).
            evidence: False uses the embedding alone, which is far quicker.
            **reading: how a file is read, such as `delimiter`.

        Returns:
            A row for each, in order, with its `score` as a tail and its `probability`.

        Example:
            >>> predictor.score([("Lyon", "in_country", "France")])["probability"].tolist()
            [1.0]
        """
        parsed, pipeline = (
            encode_queries(self._model, triples, **reading),
            Pipeline(self._model, evidence),
        )
        if parsed.problems:
            raise UserError(parsed.problems[0])
        if len(blanks := parsed.numbers[(parsed.triples == BLANK).any(1)]):
            raise UserError(f"Triple {blanks[0]} has an unknown part. Use predict_many to fill it.")
        scores = pipeline.compute_scores(parsed.triples)
        columns = make_score_columns(scores, pipeline.compute_probabilities(parsed.triples, scores))
        return Table(make_triple_columns(self._model, parsed.triples, columns))

    def discover(
        self,
        relation: Label,
        *,
        top_k: int = 10,
        heads: Candidates = None,
        tails: Candidates = None,
        include_mirrors: bool = False,
        evidence: bool = True,
        explain: bool = False,
    ) -> Table:
        """Finds the likeliest missing facts of a relation, over all pairs of entities.

        Args:
            relation: the one to search.
            top_k: the maximum number of facts.
            heads: the only heads, as `candidates` are for `predict`.
            tails: the only tails.
            include_mirrors: list the unrecorded reverses and duplicates of known facts first,
                marked in the column `mirror`.
            evidence: False uses the embedding alone.
            explain: add the column `because`.

        Returns:
            A row for each fact, likeliest first. An entity is paired with itself only if a known
            fact of the relation does so. A pair of a symmetric relation is listed once.

        Example:
            >>> len(predictor.discover("borders", heads="observed", top_k=3))
            3
        """
        pipeline = Pipeline(self._model, evidence)
        return discovery.discover(
            pipeline, relation, _validate_top_k(top_k), heads, tails, explain, include_mirrors
        )

    def with_facts(self, facts: Any, **reading: Any) -> "Predictor":
        """Adds facts and entities for inductive prediction, with nothing trained or stored.

        They count as known and as evidence. A new entity gets a vector from its facts, and can
        then be asked about and be an answer. The order and the grouping of the facts into calls
        change no answer.

        Args:
            facts: a file, a DataFrame or a list of (head, relation, tail), of known relations.
            **reading: how a file is read, such as `columns`.

        Returns:
            A new predictor. This one stays as it is.

        Example:
            >>> grown = predictor.with_facts([("Annecy", "in_country", "France")])
            >>> grown.predict("Annecy", "in_continent", top_k=1)["tail"]
            ['Europe']
        """
        labels = read_facts(facts, self.relations.labels, **reading)
        return self._extend(self._extension.add_facts(labels))

    def with_entities(self, table: Any, **reading: Any) -> "Predictor":
        """Adds entities by their features, with nothing trained or stored.

        Each can then be asked about and be an answer, with or without `with_facts`. An export needs
        `include_facts`.

        Args:
            table: more rows of the `entity_features` that the model was trained with: a file, a
                DataFrame or a list of dictionaries. The first column is the label, and any other
                may be absent.
            **reading: how a file is read, such as `delimiter`.

        Returns:
            A new predictor. This one stays as it is.
        """
        return self._extend(self._extension.add_entities(table, reading))

    def _extend(self, extension: ExtendedModel) -> "Predictor":
        extended = Predictor(extension.model)
        extended._extension, trained = extension, extension.base.entities
        earlier = set(self.entities.labels[len(trained) :])
        new = [x for x in extended.entities.labels[len(trained) :] if x not in earlier]
        _log_new_entities(new, set(extension.entities), trained)
        return extended

    def neighbours(
        self,
        entities: Label | Iterable[Label],
        *,
        top_k: int = 10,
        candidates: Candidates = None,
        approximate: bool = False,
    ) -> Table:
        """Finds the entities with the most similar vectors, by their cosine.

        Args:
            entities: one, or several.
            top_k: the maximum number of neighbours of each.
            candidates: the only neighbours allowed: a list, or a file with one on each line.
            approximate: as for `predict`.

        Returns:
            A row for each neighbour: `rank`, `entity`, `neighbour` and `similarity`.

        Example:
            >>> predictor.neighbours("Lyon", candidates=["Marseille", "Peru"])["neighbour"]
            ['Marseille', 'Peru']
        """
        if is_observed(candidates):
            raise UserError("Neighbours have no relation, so list the candidates.")
        model = self._search.open_model(candidates) if approximate else self._model
        pool = Pipeline(model).get_candidate_ids(
            CandidateFilter(resolve_candidates(self._model, candidates))
        )
        ids, search = _look_up_ids(self.entities, entities), self._search if approximate else None
        return similarity.find_neighbors(model, ids, _validate_top_k(top_k), pool, search)

    def vectors(self, entities: Label | Iterable[Label]) -> np.ndarray:
        """Looks up entities' vectors.

        Args:
            entities: one, or several.

        Returns:
            float32 `[n, dim]`.

        Example:
            >>> predictor.vectors(predictor.entities).shape
            (2285, 32)
        """
        return self._model.vectors(_look_up_ids(self.entities, entities))

    def evaluate(
        self,
        split: str = "test",
        *,
        dataset: Any = None,
        candidates: Candidates = None,
        eval_candidates: int | None = None,
        evidence: bool = True,
        **reading: Any,
    ) -> Evaluation:
        """Ranks held-out facts. Those that the model has learnt or carries are refused.

        A run is measured as it was before any refit, with its training facts as evidence.

        Args:
            split: "test", "valid" or "train".
            dataset: anything that `fit` takes. A run has its own; an export needs one. A plain
                list of other facts is ranked whole.
            candidates: the only candidates, as for `predict`.
            eval_candidates: rank against this many sampled entities, or all if 0. Only huge
                graphs sample by default.
            evidence: False measures the embedding alone.
            **reading: how `dataset` is read and split, as for `load_graph`.

        Returns:
            Filtered metrics by relation and direction, beside the popularity and neighborhood
            baselines.

        Example:
            >>> result = predictor.evaluate("valid")
            >>> result.metrics["mrr"] > result.popularity["mrr"]
            True
        """
        options = RankingOptions(split=split, eval_candidates=eval_candidates)
        pipeline, graph = evaluation.prepare_evaluation(
            self._model, dataset, options.split, evidence, reading
        )
        candidate_ids = resolve_candidates(self._model, candidates)
        if candidate_ids is not None and eval_candidates:
            raise ParameterError("Give {eval_candidates} or a list of {candidates}, not both.")
        return evaluation.evaluate(
            pipeline,
            graph,
            options.split,
            sampled_candidates=eval_candidates,
            listed=candidate_ids,
            observed=is_observed(candidates),
            also_known=None if dataset is None else self._model.known_facts,
        )

    # The rest needs a run, as an export has only what inference needs.

    @property
    def run(self) -> Run:
        """The run directory: its `path`, `settings` and `graph`."""
        if not isinstance(self._model, RunModel):
            raise UserError("This model is an export. Load the run directory that it came from.")
        if self._model.has_new_facts:
            raise ParameterError("New facts are not stored. To keep them, train with {warm_start}.")
        return self._model.run

    @property
    def metrics(self) -> dict[str, Any]:
        """`valid` and `test` before any refit, and with evidence the same two in `embedding`."""
        return self.run.metrics

    @property
    def history(self) -> list[dict[str, Any]]:
        """For each epoch: `epoch`, `loss`, `train_seconds` and, when measured, `valid`."""
        return self.run.history

    @functools.cached_property
    def model(self) -> "LinkModel":
        """A copy of the embedding, as a Keras model. `from_keras` takes it back after changes."""
        model = self.run.build_model(self._is_held_out)
        model.is_refit = self.run.is_refit and not self._is_held_out
        return model

    @property
    def _is_held_out(self) -> bool:
        return isinstance(self._model, RunModel) and self._model.held_out

    def _warn_if_model_changed(self) -> None:
        if "model" in vars(self):
            stored = self.run.build_model(self._is_held_out).get_weights()
            if not all(map(np.array_equal, self.model.get_weights(), stored)):
                _log.warning(
                    "predictor.model is a copy, so its changed weights are not written. Pass it to "
                    "tfkge.from_keras for a Predictor that has them."
                )

    def relation_vectors(
        self, relations: Label | Iterable[Label], *, reciprocal: bool = False
    ) -> np.ndarray:
        """Looks up relations' weights.

        Args:
            relations: one, or several.
            reciprocal: give those that ask for heads, instead of those that ask for tails.

        Returns:
            float32 `[n, width]`: each relation's weights end to end, in the order that the model
            declares them. An `.npz` export has them by name.

        Example:
            >>> len(predictor.relation_vectors(["borders", "speaks"]))
            2
        """
        rows = _look_up_ids(self.relations, relations) + reciprocal * len(self.relations)
        return self.run.relation_table(self._is_held_out)[rows]

    def audit(self, *, top_k: int = 10, explain: bool = False, progress: bool = True) -> Table:
        """Finds the recorded facts that are most likely to be false.

        It trains several models, so that each fact is scored by one that has neither learnt it
        nor has it as evidence. That takes about as long as the run took, or twice.

        Args:
            top_k: the maximum number of facts.
            explain: add the column `because`, the paths that support each fact.
            progress: log each model as it starts.

        Returns:
            A row for each fact, worst first, with its `doubt` from 0 to 1, and the entity that is
            `likelier` `instead_of` its head or its tail.
        """
        from tfkge.workflows.audit import audit

        return audit(self.run, _validate_top_k(top_k), explain, progress)

    @takes_settings(ExportOptions)
    def export(
        self, path: str | os.PathLike, format: str | None = None, **options: Any
    ) -> ExportReport:
        """Writes the model for use elsewhere, and checks what it wrote.

        Args:
            path: a file, or a directory for "saved_model" and "projector".
            format: "tflite", "saved_model", "npz" or "projector". The suffixes `.tflite` and `.npz`
                imply it.
            **options: the flags of `python -m tfkge.export`.

        Returns:
            Its path and size, its latency, and how far it agrees with the trained model.

        Example:
            >>> predictor.export("geo.npz").path.name
            'geo.npz'
        """
        from tfkge.exporting.writing import export_run

        format = format or _FORMAT_BY_SUFFIX.get(Path(path).suffix.lower())
        if format is None:
            raise ParameterError("End {} in .tflite or .npz, or pass {format=saved_model}.", path)
        self._warn_if_model_changed()
        return export_run(self.run, format, path, **{"held_out": self._is_held_out} | options)

    def save(self, path: str | os.PathLike) -> Path:
        """Copies the run, which `load` and the commands then open.

        Args:
            path: a new directory.

        Returns:
            That directory.
        """
        self._warn_if_model_changed()
        return self.run.copy_to(path).path

    def convert(self, to: str, run_dir: str | os.PathLike | None = None) -> "Predictor":
        """Rewrites a HolE, spectral HolE or ComplEx as another of the three, with the same scores.

        Args:
            to: "hole", "spectral_hole" or "complex".
            run_dir: a new directory for the converted run. By default it is temporary.

        Returns:
            The converted model.
        """
        from tfkge.workflows.conversion import convert_run

        return Predictor(RunModel(convert_run(self.run, to, run_dir)))


def _log_new_entities(new: list[str], declared: set[str], known: Vocabulary) -> None:
    """Logs the new entities, as a misspelt name creates one too, unless a row has `declared` it."""
    if not new:
        return
    _log.info(f"New entities: {format_row(new)}.")
    for label, name in known.find_near_names([x for x in new if x not in declared]).items():
        _log.warning(f"{label!r} is taken to be new. If you meant {name!r}, spell it so.")


def _validate_top_k(top_k: int) -> int:
    return ListLength(top_k=top_k).top_k


def _look_up_ids(vocabulary: Vocabulary, labels: Label | Iterable[Label]) -> np.ndarray:
    labels = labels if isinstance(labels, Iterable) and not isinstance(labels, str) else [labels]
    return np.array([vocabulary.id(label) for label in labels], np.int32)
