import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from experiments.runs.test_tutorial import run_blocks

from fl_dp.data.tables.schema import Range, read_schema

EXAMPLES = Path(__file__).parents[3] / "examples"
SITES = [f"processed.{site}" for site in ("cleveland", "hungarian", "switzerland", "va")]


def made_up_column(kind, generator):
    if isinstance(kind, Range):
        return generator.uniform(kind.low, kind.high, 80).round(1)
    return generator.choice(["?", "1"] if kind is None else np.concatenate(kind.values), 80)


@pytest.mark.slow
def test_the_tutorial_goes_from_files_like_the_published_ones_to_an_export(tmp_path):
    generator, columns = np.random.default_rng(0), read_schema(EXAMPLES / "heart.yaml").columns
    (tmp_path / "heart").mkdir()
    shutil.copy(EXAMPLES / "heart.yaml", tmp_path)
    for site in SITES:
        table = pd.DataFrame({name: made_up_column(k, generator) for name, k in columns.items()})
        table.to_csv(tmp_path / f"heart/{site}.data", header=False, index=False)
    run_blocks("docs/consortium.md", "sh", ["sh", "-ec"], tmp_path)
    run_blocks("docs/consortium.md", "python", [sys.executable, "-c"], tmp_path)
    predictions = pd.read_csv(tmp_path / "predictions.csv").prediction
    assert len(predictions) == 2 and predictions.isin(["absent", "present"]).all()
    statement = yaml.safe_load((tmp_path / "heart-model/statement.yaml").read_text())
    assert statement["sites"] == dict.fromkeys(SITES, 1) and not statement["cautions"]
