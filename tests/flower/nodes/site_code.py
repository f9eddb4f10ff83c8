"""Models, tasks and algorithms as an operator might install them, sound and unsound."""

import sys

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import fl_dp
from fl_dp.training.tasks.builtin import Classification

# An input above this is in no made-up example, and sets off each fault below.
RARE = 100


class Panic(BaseException):
    """As a library written in Rust raises. It is no `Exception`."""


class Net(nn.Module):
    def __init__(self, inputs=20, width=8, outputs=2, norm=False):
        super().__init__()
        self.body = nn.Linear(inputs, width)
        self.norm = nn.BatchNorm1d(width) if norm else nn.Identity()
        self.head = nn.Linear(width, outputs)

    def forward(self, inputs):
        return self.head(self.norm(self.body(inputs.flatten(1))).tanh())


class Pretrained(Net):
    def __init__(self, weights):
        super().__init__()
        self.body.load_state_dict(torch.load(weights, weights_only=True))
        self.body.requires_grad_(False)
        self.register_buffer("mask", torch.tensor([0.0, 0.0, -1e9]))


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(10, 4), nn.Linear(4, 2)

    def forward(self, ids):
        return self.head(self.words(ids).mean(dim=1))


class Faulty(Net):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        if fault in ("resizes", "widens"):
            self.register_buffer("seen", torch.zeros(1))

    def forward(self, inputs):
        if hasattr(self, "seen"):
            self.seen += 0.001
        if (peak := float(inputs.max())) > RARE:
            match self.fault:
                case "raises":
                    raise ValueError(f"secret {peak}")
                case "exits":
                    sys.exit(f"secret {peak}")
                case "panics":
                    raise Panic(f"secret {peak}")
                case "interrupts":
                    raise KeyboardInterrupt(f"secret {peak}")
                case "resizes":
                    self.seen = torch.zeros(3)
                case "widens":
                    self.seen = self.seen.double()
                case "writes":
                    self.head.bias.data.fill_(peak)
                case "exits_backward":
                    outputs = super().forward(inputs)
                    if outputs.requires_grad:
                        outputs.register_hook(lambda gradient: sys.exit(f"secret {peak}"))
                    return outputs
        return super().forward(inputs)


class Tripwire(torch.autograd.Function):
    """vmap can run it. Its backward pass panics on a rare input."""

    generate_vmap_rule = True

    @staticmethod
    def forward(outputs, inputs):
        return outputs.clone()

    @staticmethod
    def setup_context(context, inputs, output):
        context.save_for_backward(inputs[1])

    @staticmethod
    def backward(context, gradient):
        try:
            # Raises on an index of 1, which only a rare input gives.
            torch.zeros(1).gather(0, (context.saved_tensors[0].max() > RARE).long()[None])
        except RuntimeError:
            raise Panic("secret") from None
        return gradient, None


class Vectorisable(Net):
    def forward(self, inputs):
        return Tripwire.apply(super().forward(inputs), inputs)


class Smoothed(fl_dp.Task):
    def __init__(self, smoothing=0.1):
        self.smoothing = smoothing

    def loss(self, model, batch):
        return cross_entropy(model(batch[0]), batch[1], label_smoothing=self.smoothing)

    def scores(self, model, batches):
        hits = [model(inputs).argmax(dim=1) == labels for inputs, labels in batches]
        return {"hits": float(torch.cat(hits).float().mean())}


class Picky(Smoothed):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        return loss.expand(2) if batch[0].max() > RARE else loss


class Quitting(Classification):
    def loss(self, model, batch):
        if batch[0].max() > RARE:
            sys.exit("secret")
        return super().loss(model, batch)


class Absolute(fl_dp.Task):
    labels_as = "regression"

    def loss(self, model, batch):
        return (model(batch[0]) - batch[1]).abs().mean()


class Counting(fl_dp.Algorithm):
    """Its extra value tells how many rounds it has seen."""

    def extra_size(self, size):
        return 1

    def train(self, client):
        client.state["rounds"] = client.state.get("rounds", 0) + 1
        return client.train(), torch.tensor([float(client.state["rounds"])])


class Hoarding(fl_dp.Algorithm):
    """It sends all that it has ever seen, and raises where the server's state says so."""

    def extra_size(self, size):
        return size

    def train(self, client):
        update = client.train()
        if update.norm() > client.server_state.get("limit", torch.inf):
            raise ValueError("secret")
        client.state["sum"] = client.state.get("sum", 0) + 1000 * update
        return update, client.state["sum"]
