"""One client's round, from files and a JSON manifest, for those who ship results themselves."""

from fl_dp.service.client_round import train_client_model
from fl_dp.service.manifest import resolve_dp_config
from fl_dp.service.state_dicts import (
    add_gaussian_noise,
    add_laplace_noise,
    apply_dp_mechanism,
    clip_state_dict,
)

__all__ = [
    "add_gaussian_noise",
    "add_laplace_noise",
    "apply_dp_mechanism",
    "clip_state_dict",
    "resolve_dp_config",
    "train_client_model",
]
