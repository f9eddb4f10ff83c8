"""A small table that fits the stored schema, and a way to load such tables."""

from pathlib import Path

import numpy as np
import pandas as pd

from fl_dp.base.config.schema import DataConfig
from fl_dp.data.choice import load_data

FIXTURES = Path(__file__).parents[1] / "fixtures"
SCHEMA = FIXTURES / "schema_v1.yaml"
HEADER = "id,age,dose,ward,country,outcome"


def visits(count=40, seed=0):
    """Every cell is text, as in a file."""
    draw = np.random.default_rng(seed)
    table = {
        "id": [f"p{seed}-{row}" for row in range(count)],
        "age": draw.integers(20, 80, count),
        "dose": draw.uniform(-1, 2, count).round(2),
        "ward": draw.integers(1, 4, count),
        "country": draw.choice(["NO", "se"], count),
        "outcome": np.arange(count) % 2,
    }
    return pd.DataFrame(table).astype(str)


def saved(path, content, **options):
    path.parent.mkdir(exist_ok=True)
    if isinstance(content, pd.DataFrame):
        content.to_csv(path, **{"index": False} | options)
    else:
        path.write_text(content, encoding="utf-8")
    return path


def loaded(path, task="auto", **keys):
    keys = {key: str(value) if isinstance(value, Path) else value for key, value in keys.items()}
    if "schema" not in keys:
        keys = {"label": "outcome", "ignore": ["id"]} | keys
    return load_data(DataConfig(name="file", path=str(path), **keys), task)
