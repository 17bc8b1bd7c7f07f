"""The layout of the line charts and of the entity map.

Positions are percentages of the plot, from its top left, so a chart stretches to any screen while
its text keeps its size.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from tfkge.data import Graph
from tfkge.data.facts import add_reciprocals
from tfkge.serving.loaded_model import LoadedModel

MAX_POINTS, MAX_LABELS, MAX_COLOURS, MAX_LABEL_LENGTH = 1500, 60, 7, 24
CHARACTER_WIDTH, LINE_HEIGHT, LABEL_GAP = 7.2, 15, 8  # pixels
# The minimum size of the map at each breakpoint of the style sheet, in pixels.
MAP_SIZES = {"narrow": (280, 340), "medium": (560, 460), "wide": (900, 460)}


class Axis(NamedTuple):
    ticks: np.ndarray  # two to eight round numbers, evenly spaced
    is_vertical: bool

    @classmethod
    def from_range(
        cls, low: float, high: float, is_vertical: bool = False, min_step: float = 0
    ) -> Self:
        min_step = max((high - low) / (6 if is_vertical else 5) or 0.1, min_step)
        steps = 10.0 ** np.floor(np.log10(min_step)) * np.array([1, 2, 5, 10])
        step = steps[steps >= min_step][0]
        first = np.floor(low / step)
        return cls(np.arange(first, max(np.ceil(high / step), first + 1) + 1) * step, is_vertical)

    def to_position(self, value: float) -> float:
        ends = (100, 0) if self.is_vertical else (0, 100)
        return round(float(np.interp(value, self.ticks[[0, -1]], ends)), 2)

    @property
    def labels(self) -> list[tuple[float, str]]:
        """The position and text of each tick, all with the same number of decimals."""
        decimals = max(0, -int(np.floor(np.log10(self.ticks[1] - self.ticks[0]) + 1e-6)))
        return [(self.to_position(tick), f"{tick:,.{decimals}f}") for tick in self.ticks]


class Line(NamedTuple):
    x: Axis
    y: Axis
    values: dict[float, float]  # y by x

    @classmethod
    def from_epochs(cls, values: dict[float, float], last_epoch: int) -> Self:
        y = Axis.from_range(min(values.values()), max(values.values()), is_vertical=True)
        return cls(Axis.from_range(0, last_epoch, min_step=1), y, values)

    @property
    def positions(self) -> list[tuple[float, float]]:
        return [(self.x.to_position(x), self.y.to_position(y)) for x, y in self.values.items()]


class Label(NamedTuple):
    x: float
    y: float
    text: str
    is_left: bool  # of its point


class EntityMap(NamedTuple):
    entities: list[int]  # those of highest degree, then random ones
    positions: list[list[float]]
    colours: list[int]  # each entity's index in `roles`, or `MAX_COLOURS` for any other role
    roles: list[int]  # the relations, or reciprocals, that most entities answer most often
    labels: dict[str, list[Label]]  # of the entities of highest degree, for each breakpoint


def build_entity_map(model: LoadedModel, graph: Graph) -> EntityMap:
    """Projects normalised entity vectors onto their first two principal components."""
    degrees = np.bincount(graph.train[:, ::2].ravel())
    trained = np.flatnonzero(degrees)
    hubs = trained[np.argsort(-degrees[trained], kind="stable")[:MAX_LABELS]]
    sample = np.random.default_rng(0).choice(trained, min(len(trained), MAX_POINTS), False)
    entities = np.concatenate([hubs, sample[~np.isin(sample, hubs)]])[:MAX_POINTS].astype(np.int32)

    vectors = model.vectors(entities)
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30)
    u, singular_values, _ = np.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    points = np.pad(u * singular_values, ((0, 0), (0, 1)))[:, :2]  # `dim` may be 1
    positions = (100 * (points - points.min(0)) / np.ptp(points, 0).clip(1e-12)).round(1).tolist()

    roles = _find_main_roles(graph, entities).tolist()
    legend = [role for role, _ in collections.Counter(roles).most_common(MAX_COLOURS)]
    colours = [legend.index(role) if role in legend else MAX_COLOURS for role in roles]
    names = [graph.entities.readable(hub) for hub in hubs]
    labels = {name: _select_labels(positions, names, *size) for name, size in MAP_SIZES.items()}
    return EntityMap(entities.tolist(), positions, colours, legend, labels)


def _find_main_roles(graph: Graph, entities: np.ndarray) -> np.ndarray:
    """Finds the relation or reciprocal that each of `[n]` entities answers most often."""
    stride = 2 * len(graph.relations)
    facts = graph.train[np.isin(graph.train[:, ::2], entities).any(1)]
    _, roles, answers = add_reciprocals(facts, len(graph.relations)).T
    keys, counts = np.unique(answers.astype(np.int64) * stride + roles, return_counts=True)
    answers, roles = np.divmod(keys[np.lexsort([-counts, keys // stride])], stride)
    return roles[answers.searchsorted(entities)]


def _select_labels(
    positions: Sequence[Sequence[float]], names: Sequence[str], width: int, height: int
) -> list[Label]:
    """Selects the labels that overlap no earlier one on a plot of at least `width` pixels."""
    labels = []
    boxes: list[tuple[float, float, float]] = []
    for (x, y), name in zip(positions, names, strict=False):
        text = name if len(name) <= MAX_LABEL_LENGTH else name[: MAX_LABEL_LENGTH - 1] + "…"
        length, row = CHARACTER_WIDTH * len(text) + LABEL_GAP, y * height / 100
        is_left = x * width / 100 + length > width
        start = x * width / 100 - length * is_left
        if start >= 0 and all(
            abs(row - other_row) > LINE_HEIGHT or start > right or start + length < left
            for left, right, other_row in boxes
        ):
            boxes.append((start, start + length, row))
            labels.append(Label(x, y, text, is_left))
    return labels
