"""What `train.schedule` and `server.schedule` mean."""

import math

from fl_dp.config.schema import Schedule


def rate_left(schedule: Schedule, done: int, total: int) -> float:
    """The share of the rate for the step that follows `done` of `total`."""
    progress = min(done / max(total, 1), 1.0)
    shares = {
        "constant": 1.0,
        "linear": 1 - progress,
        "cosine": (1 + math.cos(math.pi * progress)) / 2,
    }
    return shares[schedule]
