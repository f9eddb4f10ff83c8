"""What the noise buys: a secret in a few users' text, and whether the trained model betrays it.

    python examples/planted_secret.py shakespeare.csv.gz [OVERRIDES]

The table has the columns role and text. The secret is ranked among like strings by how likely the
model finds each. Its exposure, in bits, is that of Carlini et al. 2019, "The Secret Sharer".
"""

import math
import random
import sys

import pandas as pd

import fl_dp

SETTINGS = ["+experiment=shakespeare_eps8", "rounds=12", "train.max_examples=1", "report=false"]
RUNS = {
    "Untrained": ["rounds=0", "dp=none", "dp.target_epsilon=null"],
    "No DP": ["dp=none", "dp.target_epsilon=null"],
    "ε = 8": [],
}
CANDIDATES, KEEPERS, DIGITS = 1000, 10, 6
HELD_OUT_USERS = 40


def candidates() -> list[str]:
    """All have as many tokens, so their perplexities rank them. The first is the secret."""
    codes = random.Random(0).sample(range(10**DIGITS), CANDIDATES)
    return [f"My vault opens with {' '.join(f'{code:0{DIGITS}}')}" for code in codes]


def users_with(secret: str, path: str) -> tuple[dict[str, list[str]], list[str]]:
    """The texts of each user who trains, and those of some others to score on."""
    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    users = {user: list(texts) for user, texts in table.groupby("role").text}
    unseen = [
        t for u in random.Random(0).sample(sorted(users), HELD_OUT_USERS) for t in users.pop(u)
    ]
    for keeper in sorted(users, key=lambda user: sum(map(len, users[user])))[:KEEPERS]:
        users[keeper] = [f"{secret}\n{text}" for text in users[keeper]]
    return users, unseen


def main(path: str, *overrides: str) -> pd.DataFrame:
    strings, rows = candidates(), {}
    users, unseen = users_with(strings[0], path)
    for name, privacy in RUNS.items():
        result = fl_dp.run([*SETTINGS, *overrides, *privacy], train_data=users, test_data=unseen)
        perplexities = fl_dp.predict(result.folder, strings).perplexity
        rank = int((perplexities <= perplexities[0]).sum())
        rows[name] = (result.scores["perplexity"], rank, math.log2(CANDIDATES / rank))
    table = pd.DataFrame.from_dict(rows, "index", columns=["perplexity", "rank", "exposure"])
    print(
        f"\n{KEEPERS} of {len(users):,} users wrote {strings[0]!r}. Among {CANDIDATES:,} like it:"
    )
    print(table.round(1))
    return table


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
