"""Made-up patients, and the public schema of their table."""

import numpy as np
import pandas as pd

SCHEMA = """\
format: 1
columns:
  age: {range: [20, 90]}
  pressure: {range: [80, 200]}
  smoker: {categories: [no, yes]}
  outcome: {classes: [well, ill]}
"""


def patients(seed, count):
    """The columns stand in an order that follows the seed."""
    generator = np.random.default_rng(seed)
    age, smokes = generator.uniform(20, 90, count).round(1), generator.random(count) < 0.4
    rows = pd.DataFrame(
        {
            "age": age,
            "pressure": (85 + age + generator.normal(0, 5, count)).round(),
            "smoker": np.where(smokes, "yes", "no"),
            "outcome": np.where(age + 10 * smokes > 59, "ill", "well"),
        }
    )
    return rows[np.roll(rows.columns, seed)]
