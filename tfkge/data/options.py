"""The options for reading and splitting a dataset."""

import dataclasses
import io
import os
import re
from collections.abc import Collection
from typing import Any

from tfkge.data.entity_features import Kind
from tfkge.utils.errors import Parameter, ParameterError
from tfkge.utils.settings import Settings, setting

DELIMITERS = {"tab": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
DATE_ORDERS = ["dmy", "mdy", "ymd"]
TEXT_OPTIONS = ("encoding", "quoting", "skip_invalid_rows")  # also for a table of features
_VALUE_COLUMNS = ("weight_column", "truth_column", "time_column")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions(Settings):
    """How files are read."""

    columns: tuple[str, ...] | None = setting(
        None,
        "The head, relation and tail columns, by header name or by position from 1. "
        "Two columns are a head and a tail.",
    )
    relation_name: str | None = setting(
        None, "The relation of a two-column list. By default, its file's name."
    )
    entity_column: str | None = setting(
        None,
        "Read a wide table: this column is the head, and each other a relation or a feature.",
    )
    list_separator: str | None = setting(
        None, "The separator of the values in one cell of a wide table, such as ; or pipe."
    )
    weight_column: str | None = setting(
        None, "The column of each fact's weight in the loss. A row with 0 is skipped."
    )
    truth_column: str | None = setting(
        None,
        "The column in which 0, -1 or false marks a false triple, or none if every row is a fact. "
        "By default it is found by its name and values.",
    )
    time_column: str | None = setting(
        None, "Hold out the latest facts by this column of dates or numbers, such as epoch seconds."
    )
    date_order: str | None = setting(
        None,
        "The order of day, month and year in dates such as 01/02/2024. By default, the only "
        "order that fits all rows.",
        choices=DATE_ORDERS,
    )
    where: tuple[str, ...] | None = setting(
        None,
        "Keep the rows that meet all these conditions, such as rating>=4, type=Gene|Drug or "
        "date<2024-01-01. The operators are =, !=, <, <=, > and >=.",
    )
    skip_invalid_rows: bool = setting(
        False, "Skip rows with a blank or invalid field, or a wrong field count, with a warning."
    )
    skip_unknown: bool = setting(
        False, "Skip held-out triples with an entity or relation that is absent from training."
    )
    adjacency_list: bool | None = setting(
        None, "Whether each line is a head and any number of tails. Detected for ids by default."
    )
    typed_ids: bool | None = setting(
        None,
        "Whether ids count within each type of entity, so that drug:0 and disease:0 differ. "
        "By default, a number that two types share stops the run.",
    )
    header: bool | None = setting(
        None, "Whether the first row names the columns. By default, familiar names make a header."
    )
    delimiter: str | None = setting(
        None, "One character, or tab, comma, semicolon, pipe or space. Detected by default."
    )
    quoting: bool | None = setting(
        None, 'Whether "..." wraps a field. By default it does, except between tabs or spaces.'
    )
    encoding: str = setting("utf-8", "The text encoding, such as cp1252.")
    sheet: str | None = setting(None, "The sheet to read, in a workbook that has several.")
    keep_literals: bool = setting(False, "Read RDF literals as entities instead of as features.")
    names: str | None = setting(
        None, "A table of labels and their display names: its column name, or else the second."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        columns = [column.strip().casefold() for column in self.columns or ()]
        if len(columns) not in (0, 2, 3) or len(set(columns)) < len(columns):
            raise ParameterError(
                "{columns} takes three different columns (head, relation, tail) or two (head, "
                "tail), not {}.",
                ",".join(self.columns or ()),
            )
        for name in ("columns", "relation_name", "truth_column", "typed_ids"):
            if self.entity_column and getattr(self, name):
                raise ParameterError(
                    "{} does not apply to the wide table of {entity_column}.", Parameter(name)
                )
        for name in ("columns", "entity_column", "header"):
            if self.adjacency_list and getattr(self, name):
                raise ParameterError("{} does not apply to an {adjacency_list}.", Parameter(name))
        self.get_value_columns()  # validates the conditions
        if self.list_separator and not self.entity_column:
            raise ParameterError(
                "{list_separator} splits the cells of a wide table: set {entity_column}."
            )
        for name in ("relation_name", "entity_column", *_VALUE_COLUMNS):
            if (text := getattr(self, name)) is not None and not text.strip():
                raise ParameterError("{} is empty. Give a name, or omit it.", Parameter(name))
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise ParameterError(
                "Unknown {encoding} {!r}. Try utf-8 or cp1252.", self.encoding
            ) from None
        if self.delimiter is not None:
            object.__setattr__(self, "delimiter", _normalize_delimiter(self.delimiter))
        if self.list_separator:  # values are trimmed anyway, and a flagfile would strip it
            separator = self.list_separator.strip() or _normalize_delimiter(self.list_separator[0])
            object.__setattr__(self, "list_separator", separator)

    def get_value_columns(self) -> list[str]:
        """Returns the columns that are named for weights, truth values, times and conditions."""
        names = [getattr(self, name) for name in _VALUE_COLUMNS]
        names += [parse_condition(text)[0] for text in self.where or ()]
        return [name for name in names if name and name != "none"]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class FeatureOptions(Settings):
    """The text and the attributes of entities."""

    entity_features: str | object | None = setting(
        None,
        "A table with a header and a row for each entity, whose first column is the label; "
        "catalogue for that of a catalogue graph; or none for no features. By default, a node "
        "table, RDF literals and a wide table's numbers, dates and free text are features.",
    )
    entity_sheet: str | None = setting(None, "The sheet of {entity_features}, if it has several.")
    entity_vectors: str | object | None = setting(
        None, "Your own vectors of entities: an .npz with labels [n] and vectors [n, width]."
    )
    text_columns: tuple[str, ...] = setting((), "The feature columns to read as text.")
    numeric_columns: tuple[str, ...] = setting(
        (), "The feature columns to read as numbers or dates."
    )
    categorical_columns: tuple[str, ...] = setting(
        (), "The feature columns to read as categories or lists of categories."
    )
    relation_columns: tuple[str, ...] = setting(
        (), "The columns of a wide table to read as facts, although they look like features."
    )

    def __post_init__(self) -> None:
        in_memory = self.get_in_memory_sources()
        vars(self).update(dict.fromkeys(in_memory))  # the base class accepts only text
        super().__post_init__()
        vars(self).update(in_memory)
        for name in ("entity_features", "entity_vectors"):
            if self.has_keyword("", name):
                raise ParameterError("{} is empty. Give a file, or omit it.", Parameter(name))
        if self.entity_sheet and not str(self.entity_features).lower().endswith((".xlsx", ".xlsm")):
            raise ParameterError("{entity_sheet} needs a workbook as {entity_features}.")
        for name, (flag, _) in self.get_declared_kinds().items():
            if name in self.relation_columns:
                template = "The column {!r} is in both {} and {relation_columns}. Choose one."
                raise ParameterError(template, name, Parameter(flag))
            if self.has_keyword("none"):
                raise ParameterError("{} conflicts with {entity_features=none}.", Parameter(flag))

    def has_keyword(self, keyword: str, name: str = "entity_features") -> bool:
        """Compares a setting with `keyword`, which `==` cannot do for a DataFrame."""
        return isinstance(value := getattr(self, name), str) and value == keyword

    def has_table(self) -> bool:
        """Returns whether `entity_features` is the user's own table."""
        is_keyword = self.has_keyword("none") or self.has_keyword("catalogue")
        return self.entity_features is not None and not is_keyword

    def get_paths(self) -> list[str]:
        """Returns the files that the settings name."""
        sources = (self.entity_features if self.has_table() else None, self.entity_vectors)
        return [source for source in sources if isinstance(source, str)]

    def get_shared_options(self) -> set[str]:
        """Returns the fields of `ReadOptions` that may be set for the features alone."""
        is_file = self.has_table() and isinstance(self.entity_features, str)
        return {"date_order", *(TEXT_OPTIONS if is_file else ())}

    def get_in_memory_sources(self) -> dict[str, Any]:
        """Returns the tables and vectors that are not paths, by the name of their setting."""
        sources = {name: getattr(self, name) for name in ("entity_features", "entity_vectors")}
        return {k: v for k, v in sources.items() if not isinstance(v, str | os.PathLike | None)}

    def get_declared_kinds(self) -> dict[str, tuple[str, Kind]]:
        """Maps each column that a setting names to that setting and its kind."""
        kinds: dict[str, Kind] = {"text_columns": "text", "numeric_columns": "number"}
        kinds["categorical_columns"] = "category"
        declared: dict[str, tuple[str, Kind]] = {}
        for flag, kind in kinds.items():
            for name in filter(None, map(str.strip, getattr(self, flag) or ())):
                if (other := declared.setdefault(name, (flag, kind))[0]) != flag:
                    template = "The column {!r} is in both {} and {}. Choose one."
                    raise ParameterError(template, name, Parameter(other), Parameter(flag))
        return declared


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitOptions(Settings):
    """How triples are held out. A dataset's own splits are kept unless these ask for others."""

    valid_fraction: float | None = setting(
        None,
        "The fraction held out for validation. By default a tenth, and at most 20,000 triples.",
        minimum=0,
        maximum=1,
    )
    test_fraction: float | None = setting(
        None, "The fraction held out for testing, with the same default.", minimum=0, maximum=1
    )
    holdout_relations: tuple[str, ...] | None = setting(
        None, "Hold out these relations only. The fractions are then fractions of their triples."
    )
    split_by: str = setting(
        "pair",
        "pair holds out a triple together with its mirrors in symmetric, inverse and duplicate "
        "relations; triple holds out each alone.",
        choices=("pair", "triple"),
    )
    split_seed: int = setting(0, "The seed of the split, independent of {seed}.", minimum=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.valid_fraction or 0) + (self.test_fraction or 0) >= 1:
            raise ParameterError("{valid_fraction} and {test_fraction} must add up to less than 1.")


def parse_condition(text: str) -> tuple[str, str, str]:
    """Splits a condition of `where` into its column, operator and operand."""
    if not (match := re.fullmatch(r"([^<>=]+?)(>=|<=|!=|==?(?!>)|<(?!>)|>)(.*)", text.strip())):
        raise ParameterError(
            "{where} takes conditions such as rating>=4, not {!r}. In a shell, quote them.", text
        )
    return match[1].strip(), match[2], match[3].strip()


def validate_date_order(options: ReadOptions) -> None:
    """Raises if `date_order` is set for no column of dates."""
    if options.date_order and not (options.time_column or options.where):
        raise ParameterError(
            "{date_order} applies to {time_column} or {where}, or to dates among the features."
        )


def get_overrides(options: Settings) -> dict[str, Any]:
    """Returns the options that differ from their defaults. A run's flags.cfg lists all."""
    defaults = type(options)().as_dict()
    return {
        name: value
        for name, value in options.as_dict().items()
        if value != defaults.get(name) and value not in ((), "")
    }


def validate_options(options: Settings, applicable: Collection[str], source: str) -> None:
    """Raises if an option that is not `applicable` to `source` is set."""
    for name, value in get_overrides(options).items():
        if name not in applicable:
            raise ParameterError(
                "{} does not apply to {}. Leave it out.", Parameter(name, value), source
            )


def _normalize_delimiter(delimiter: str) -> str:
    """Returns a delimiter's name if it has one, since a flagfile would strip a tab or a space."""
    names = {character: name for name, character in DELIMITERS.items()} | {r"\t": "tab"}
    name = names.get(delimiter, delimiter.lower())
    if name in DELIMITERS:
        return name
    if len(delimiter) != 1 or delimiter.isspace() or delimiter == '"':
        raise ParameterError(
            "{delimiter} must be one character or one of {}, not {!r}.",
            ", ".join(DELIMITERS),
            delimiter,
        )
    return delimiter
