"""The workload on pfl-research: `peer_pfl.py MODEL TRUST`. It runs in its own environment."""

import sys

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
from turns import Turns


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
    def __init__(self, turns: Turns[int]) -> None:
        self._thread_counts = iter(turns)

    def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
        torch.set_num_threads(next(self._thread_counts, 1))
        return False, Metrics()


def main(name: str, trust: str) -> None:
    train = workload.on_device(workload.training_set(name))

    def dataset(user: int) -> Dataset:
        own = train[user * workload.EXAMPLES : (user + 1) * workload.EXAMPLES]
        return Dataset((own.inputs, own.targets), user_id=str(user))

    sampler = get_user_sampler("minimize_reuse", range(workload.clients(name)))
    users = FederatedDataset(dataset, sampler)
    mechanism = GaussianMechanism(workload.CLIP, workload.NOISE)
    if trust == "central":
        mechanism = CentrallyAppliedPrivacyMechanism(mechanism)
    module, turns = Classifier(name).to(workload.DEVICE), Turns(workload.thread_counts())
    FederatedAveraging().run(
        # It evaluates only in the first round, which is not counted.
        NNAlgorithmParams(
            len(turns) + 1, 1000, train_cohort_size=workload.cohort(name), val_cohort_size=None
        ),
        SimulatedBackend(users, users, [mechanism]),
        PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), lr=0.3)),
        NNTrainHyperParams(
            local_batch_size=workload.BATCH,
            local_num_epochs=1,
            local_learning_rate=workload.LEARNING_RATE,
        ),
        NNEvalHyperParams(local_batch_size=None),
        [Stopwatch(turns)],
        send_metrics_to_platform=False,
    )
    seconds, threads = turns.fastest()
    workload.report({"seconds": seconds, "threads": threads})


if __name__ == "__main__":
    main(*sys.argv[1:])
