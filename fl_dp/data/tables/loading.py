"""From the columns of tables to features, labels and owners."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fl_dp.base.config.schema import DataConfig
from fl_dp.base.errors import InputError
from fl_dp.base.notes import Note
from fl_dp.data.keys import COLUMN_TASKS, check_roles, folded, listed, not_found, shown
from fl_dp.data.limits import check_limit
from fl_dp.data.source import SCALING_CAVEAT, Source
from fl_dp.data.splits import Rows
from fl_dp.data.tables.columns import (
    Column,
    Table,
    is_unnamed,
    joined,
    named_columns,
    wanted_columns,
)
from fl_dp.data.tables.encoding import PublicTable, TableEncoding
from fl_dp.data.tables.fields import (
    MISSING,
    UNLISTED,
    Choice,
    Field,
    codes_of,
    encoded,
    numbers_or_gaps,
)
from fl_dp.data.tables.files import read_table
from fl_dp.data.tables.fitting import Categories, Numbers, read_feature
from fl_dp.data.tables.labels import read_labels, read_targets
from fl_dp.data.tables.rows import (
    FILLING_CAVEAT,
    Mask,
    Tables,
    absent,
    finished_source,
    kept_rows,
    table_sets,
)
from fl_dp.data.tables.schema import Listed, Range, read_schema

_CATEGORY_CAVEAT = Note("found_categories")
_DRAFT_CAVEAT = Note("draft_schema")


def read_tables(paths: Sequence[Path], config: DataConfig, task: str) -> Source:
    """Each path is a table or a folder of them, the second for testing. Columns match by name."""
    public, config = _public_table(config, task)
    sets = table_sets(paths)
    files = [file for sites in sets for file in sites.values()]
    read = _fitted_tables if public is None else partial(_described_tables, public)
    whole = Tables(read(files, config), len(sets[0]))
    names = tuple(column.name for column in whole.tables[0].values())
    encoding = TableEncoding((), names, tuple(config.labels), config.header, config.decimal)
    tables = _without_gaps(whole, config, public)
    if public is None:
        source = _fitted_source(tables, config, task, encoding)
    else:
        source = _public_source(tables, public, encoding)
    return finished_source(source, whole, tables, config, sets)


def _public_table(config: DataConfig, task: str) -> tuple[PublicTable | None, DataConfig]:
    """What any schema describes, and the config with what the schema settles."""
    if config.schema is None:
        return None, config
    unused = [*config.ignore, *filter(None, [config.client])]
    schema = read_schema(config.schema)
    public = PublicTable.of(schema, config.labels, task, unused=unused, normalize=config.normalize)
    described = {folded(name): kind for name, kind in schema.columns.items() if kind is not None}
    described.pop(folded(config.client or ""), None)
    for name in config.categorical:
        if isinstance(described.get(folded(name)), Range):
            raise InputError(
                f"data.categorical names {shown(name)}, but {schema.path} gives it a range. List "
                "its categories there, or take it out of data.categorical."
            )
    categorical = [name for name in config.categorical if folded(name) not in described]
    return public, replace(config, label=list(public.labels), categorical=categorical)


def _fitted_tables(files: Sequence[Path], config: DataConfig) -> list[Table]:
    tables = [named_columns(read_table(file, config)) for file in files]
    first = tables[0]
    names, source = [column.name for column in first.values()], f"the columns of {files[0]}"
    if config.label is None:
        raise not_found("data.label", None, names, source)
    known = [column.name for table in tables for column in table.values()]
    check_roles(config, list(dict.fromkeys(known)), source)
    unused = set(map(folded, (config.client or "", *config.ignore)))
    needed = set(map(folded, config.groups))
    for file, table in zip(files, tables, strict=True):
        if unshared := sorted((first.keys() ^ table.keys()) - (unused - needed)):
            raise InputError(
                f"Only one of {files[0]} and {file} has the column "
                f"{shown((first | table)[unshared[0]].name)}. Give every table the same columns, "
                "or drop it with data.ignore."
            )
    return tables


def _described_tables(
    public: PublicTable, files: Sequence[Path], config: DataConfig
) -> list[Table]:
    schema = public.schema
    ignored = [name for name, kind in schema.columns.items() if kind is None]
    reading = replace(config, ignore=[*config.ignore, *ignored])
    needed = [*(field.name for field in public.fields), *public.labels, *config.groups]
    allowed = set(map(folded, (*schema.columns, *config.ignore, *needed, config.client or "")))
    tables: list[Table] = []
    for file in files:
        columns = read_table(file, reading, tuple(schema.columns))
        names = [column.name for column in columns if not is_unnamed(folded(column.name))]
        if not tables:
            check_roles(config, [*names, *schema.columns], f"the columns of {file}")
        wanted_columns(columns, needed, f"the schema {schema.path}")
        if unknown := [name for name in names if folded(name) not in allowed]:
            raise InputError(
                f"The schema {schema.path} says nothing of {listed(unknown)} in {file}. Describe "
                "each column there, or mark it there as ignore."
            )
        tables.append(wanted_columns(columns, names, str(file)))
    return tables


def _without_gaps(whole: Tables, config: DataConfig, public: PublicTable | None) -> Tables:
    exact = set(map(folded, config.categorical))
    described = {} if public is None else {folded(n): k for n, k in public.schema.columns.items()}
    features = _feature_keys(whole, config) if public is None else [f.name for f in public.fields]

    def gaps(column: Column) -> Mask:
        found = absent(column, folded(column.name) in exact)
        if found.any() and isinstance(kind := described.get(folded(column.name)), Listed):
            # A schema may list NA or ? as a value like any other.
            return codes_of(column, kind.values) == MISSING
        return found

    # Outside data.missing=drop, even an empty cell is a category as written.
    checked = [key for key in map(folded, features) if config.missing == "drop" or key not in exact]
    kept = []
    for position, table in enumerate(whole.tables):
        essential = [*map(folded, config.labels)]
        if config.client and position < whole.training:
            essential += wanted_columns([*table.values()], [config.client], "data.client")
        keys = essential if config.missing == "impute" else essential + checked
        found = {key: gaps(table[key]) for key in keys}
        kept.append(kept_rows(table, found, essential, config.missing))
    return whole.only(kept)


def _feature_keys(tables: Tables, config: DataConfig) -> list[str]:
    others = set(map(folded, (*config.labels, config.client or "", *config.ignore)))
    return [key for key in tables.tables[0] if key not in others]


def _fitted_source(
    tables: Tables, config: DataConfig, task: str, encoding: TableEncoding
) -> Source:
    exact = set(map(folded, config.categorical))
    labels = [tables[label] for label in config.labels]
    targets: NDArray[Any]
    classes: tuple[str, ...] = ()
    target_names: tuple[str, ...] = ()
    if task in COLUMN_TASKS:
        target_names = tuple(columns[0].name for columns in labels)
        for name in (name for name in target_names if folded(name) in exact):
            raise InputError(
                f"data.categorical names {shown(name)}, but task={task} reads its targets as "
                "numbers. Take it out of data.categorical."
            )
        targets = read_targets(list(zip(*labels, strict=True)), task)
    else:
        as_written = folded(config.labels[0]) in exact
        targets, classes = read_labels(labels[0], as_written, task, tables.training)
    keys = _feature_keys(tables, config)
    features = [read_feature(tables[key], tables.training, key in exact) for key in keys]
    if not features:
        raise InputError(f"{config.path} has no feature columns. Add some, or shorten data.ignore.")
    _check_size(len(targets), sum(feature.most_inputs for feature in features), config.path)
    kinds = set(map(type, features))
    caveats = [_CATEGORY_CAVEAT] * (Categories in kinds)
    caveats += [SCALING_CAVEAT] * (Numbers in kinds and config.normalize)
    caveats += [FILLING_CAVEAT] * (Numbers in kinds and config.missing == "impute")

    def inputs(rows: Rows, fitted: int) -> tuple[NDArray[Any], TableEncoding]:
        how = rows[:fitted], config.normalize, config.missing == "impute"
        fields, values = zip(*(feature.fitted(*how) for feature in features), strict=True)
        return encoded(fields, values, rows), replace(encoding, fields=fields)

    return Source(inputs, targets, classes, tables.test_size, None, (*caveats,), target_names)


def _public_source(tables: Tables, public: PublicTable, encoding: TableEncoding) -> Source:
    schema = public.schema
    _check_size(sum(tables.sizes), public.width, str(schema.path))
    labels = [_joined(partial(_label, public, name), tables[name]) for name in public.labels]
    values = [_joined(partial(_described, field), tables[field.name]) for field in public.fields]
    encoding = replace(encoding, fields=public.fields, public=not schema.draft)
    return Source(
        lambda rows, fitted: (encoded(public.fields, values, rows), encoding),
        public.targets(labels),
        public.classes,
        tables.test_size,
        caveats=(_DRAFT_CAVEAT,) * schema.draft,
        target_names=public.target_names,
        public_targets=True,
        target_ranges=public.target_ranges,
    )


def _joined(read: Callable[[Column], NDArray[Any]], columns: Sequence[Column]) -> NDArray[Any]:
    return joined([read(column) for column in columns])


def _label(public: PublicTable, name: str, column: Column) -> NDArray[np.float64]:
    if public.task == "regression":
        return numbers_or_gaps(column, "Correct it.", clamped=True)
    values = public.target_values(name, column)
    if (unlisted := np.isnan(values)).any():
        raise column.refusal(
            unlisted, f"is in no class of {public.schema.path}. Correct it, or list it there."
        )
    return values


def _described(field: Field, column: Column) -> NDArray[Any]:
    """What `field` reads, with a word where the schema seems not to fit the table."""
    values: NDArray[Any]
    if isinstance(field, Choice):
        values = field.read(column)
        odd, problem = (
            values == UNLISTED,
            "is not among the schema's categories, and sets no input.",
        )
        doubtful = odd.any()
    else:
        assert field.bounds is not None
        values = numbers_or_gaps(column, "Correct it, as the schema gives a range.", clamped=True)
        odd = (values < field.bounds[0]) | (values > field.bounds[1])
        problem = "is outside the schema's range, and is clamped. Check the column's unit."
        doubtful = odd.mean() > 0.2
    if doubtful:
        warnings.warn(str(column.refusal(odd, problem)), stacklevel=1)
    return values


def _check_size(rows: int, width: int, source: str | None) -> None:
    remedy = "Each category counts as a column. Use fewer rows, or data.ignore."
    check_limit("values", rows * width, str(source), remedy)
