"""A user's Hydra app that calls fl-dp. Its argument says which of the two is imported first."""

import logging
import random
import sys

import hydra
import numpy as np
import torch
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobRuntime
from omegaconf import OmegaConf

if sys.argv.pop(1) == "fl_dp":
    pass

store = ConfigStore.instance()
store.store("schema", {"width": 3})
store.store("config", {"defaults": ["schema", "_self_"], "depth": 2})
store.store("mlp", {"theirs": True}, group="model")
store.store("long", {}, group="rounds")

SMALL = "report=false clients.count=4 rounds=1 dp=dp_sgd train.batch_size=2 dp.secure_rng=false"


def make_model():
    return torch.nn.Linear(4, 2)


def surroundings():
    return [
        GlobalHydra.instance().hydra,
        HydraConfig.get(),
        hydra.version.getbase(),
        JobRuntime().get("name"),
        list(ConfigStore.instance().repo),
        hydra.compose("config"),
        OmegaConf.create({"at": "${now:%Y}"}).at,
        list(sys.path),
        logging.getLogger("absl").level,
        list(logging.root.handlers),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
        torch.get_num_threads(),
    ]


@hydra.main(config_path=None, config_name="config", version_base="1.2")
def app(config):
    import fl_dp

    assert config == {"width": 3, "depth": 2}
    OmegaConf.register_new_resolver("now", lambda pattern: "theirs", replace=True)
    pairs, model = [(torch.randn(4), row % 2) for row in range(20)], make_model()
    before = surroundings()
    own = "model=custom model._target_=__main__.make_model"
    result = fl_dp.run(f"{SMALL} {own}", train_data=pairs)
    assert result.status == "finished" and "theirs" not in str(result.folder)
    assert surroundings() == before
    for overrides in ("mistyped=1", SMALL):
        try:
            fl_dp.run(overrides, train_data=pairs, on_round=lambda row: 1 / 0)
        except (ValueError, RuntimeError) as error:
            print("raised", type(error).__name__)
        assert surroundings() == before
    fl_dp.PrivateClient.from_overrides("clients.count=2", model=model, data=pairs)
    fl_dp.PrivateFedAvg.from_overrides("clients.count=2", model=model)
    assert surroundings() == before


app()
