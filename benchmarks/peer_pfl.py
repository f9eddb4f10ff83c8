"""The workload on pfl-research: `peer_pfl.py MODEL TRUST`. It runs in its own environment."""

import sys
import time
from itertools import pairwise

import torch
import workload
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism


class Classifier(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.body = workload.network(name)

    def loss(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        # pfl leaves the mode to the model, and dropout needs it.
        self.train()
        return torch.nn.functional.cross_entropy(self.body(inputs), targets)

    def metrics(self, *batch: torch.Tensor) -> dict[str, float]:
        return {}


class Stopwatch(TrainingProcessCallback):
    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
        self.times.append(time.perf_counter())
        return False, Metrics()


def rounds(name: str, trust: str) -> list[float]:
    train = workload.training_set(name)

    def dataset(user: int) -> Dataset:
        own = train[user * workload.EXAMPLES : (user + 1) * workload.EXAMPLES]
        return Dataset((own.inputs, own.targets), user_id=str(user))

    sampler = get_user_sampler("minimize_reuse", range(workload.clients(name)))
    users = FederatedDataset(dataset, sampler)
    mechanism = GaussianMechanism(workload.CLIP, workload.NOISE)
    if trust == "central":
        mechanism = CentrallyAppliedPrivacyMechanism(mechanism)
    module, stopwatch = Classifier(name), Stopwatch()
    FederatedAveraging().run(
        # It evaluates only in the first round, which is not counted.
        NNAlgorithmParams(6, 1000, train_cohort_size=workload.cohort(name), val_cohort_size=None),
        SimulatedBackend(users, users, [mechanism]),
        PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), lr=0.3)),
        NNTrainHyperParams(
            local_batch_size=workload.BATCH,
            local_num_epochs=1,
            local_learning_rate=workload.LEARNING_RATE,
        ),
        NNEvalHyperParams(local_batch_size=None),
        [stopwatch],
        send_metrics_to_platform=False,
    )
    return [end - start for start, end in pairwise(stopwatch.times)]


if __name__ == "__main__":
    workload.report(workload.at_best_threads(lambda: rounds(*sys.argv[1:])))
