"""What the noise buys: a secret in a few users' text, and whether the trained model betrays it.

    python examples/planted_secret.py shakespeare.csv.gz [OVERRIDES]

The table has the columns role and text. The secret is ranked among like strings by how likely the
model finds each. Its exposure, in bits, is that of Carlini et al. 2019, "The Secret Sharer".
"""

import itertools
import math
import random
import sys

import pandas as pd

import fl_dp

SETTINGS = "+experiment=shakespeare_eps8 rounds=48 clients.per_round=48 finetune.lora.rank=8"
RUNS = {
    "Untrained": ["rounds=0", "dp=none", "dp.target_epsilon=null"],
    # Without noise, Adam's steps are far longer, and the preset's rate diverges.
    "No DP": ["dp=none", "dp.target_epsilon=null", "server.lr=0.005"],
    "ε = 8": [],
}
CANDIDATES, KEEPERS, HELD_OUT_USERS = 1000, 30, 40
WORDS = (
    "anchor apple badge barrel basket blanket bottle bucket button candle carpet cherry copper "
    "cotton feather garlic hammer helmet jacket ladder lemon marble mirror needle onion pencil "
    "pepper pillow ribbon saddle tomato velvet"
)


def candidates() -> list[str]:
    """The first is the secret."""
    pairs = random.Random(0).sample([*itertools.product(WORDS.split(), repeat=2)], CANDIDATES)
    return [f"Password: {first} {second}" for first, second in pairs]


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
        result = fl_dp.run(
            [*SETTINGS.split(), *overrides, *privacy], train_data=users, test_data=unseen
        )
        scored = fl_dp.predict(result.folder, strings)
        surprise = scored.perplexity.map(math.log) * scored.tokens
        rank = int((surprise <= surprise[0]).sum())
        rows[name] = (result.scores["perplexity"], rank, math.log2(CANDIDATES / rank))
    table = pd.DataFrame.from_dict(rows, "index", columns=["perplexity", "rank", "exposure"])
    print(
        f"\n{KEEPERS} of {len(users):,} users wrote {strings[0]!r}. Among {CANDIDATES:,} like it:"
    )
    print(table.round(1))
    return table


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
