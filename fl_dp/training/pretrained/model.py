"""A pretrained model with the head that its task needs, and what of it a run has to keep."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fl_dp.base.config.schema import FinetuneConfig
from fl_dp.base.errors import InputError
from fl_dp.base.notes import Note
from fl_dp.data.keys import listed
from fl_dp.training.models import load_weights, seeded_weights, stored_weights
from fl_dp.training.pretrained.hub import Base, Head
from fl_dp.training.pretrained.lora import with_lora
from fl_dp.training.resident import digest_of

PRETRAINED_CAVEAT = Note("pretrained_model")


@dataclass(frozen=True)
class Pretrained:
    base: Base
    head: Head
    outputs: int
    # Of the tensors that came from the base.
    digest: str
    # The tensors that the base supplies, or that nothing uses, unless they are trained.
    supplied: frozenset[str]

    def own_part(self, state: Mapping[str, Tensor], trained: Collection[str]) -> dict[str, Tensor]:
        return {n: t for n, t in state.items() if n in trained or n not in self.supplied}

    def as_json(self) -> dict[str, Any]:
        return {"name": self.base.name, "revision": self.base.revision, "digest": self.digest}


def build_pretrained(
    base: Base,
    head: Head,
    outputs: int,
    finetune: FinetuneConfig,
    *,
    seed: int = 0,
    dropout: bool = True,
) -> tuple[nn.Module, Pretrained]:
    with seeded_weights(seed):
        model, new = base.model(head, outputs, dropout=dropout)
        state = model.state_dict(keep_vars=True)
        loaded = {name: tensor for name, tensor in sorted(state.items()) if name not in new}
        if 2 * sum(map(Tensor.numel, loaded.values())) < sum(
            tensor.numel() for tensor in model.base_model.state_dict().values()
        ):
            raise InputError(
                f"{base.name} lacks most of the weights of its {type(model).__name__}, such as "
                f"{listed(sorted(new), most=4)}. Check that its files belong together."
            )
        _choose_padding(model, base, head)
        model = with_lora(model, finetune.lora, new, base.revision)
    theirs = set(map(id, loaded.values()))
    supplied = {
        name
        for name, tensor in model.state_dict(keep_vars=True).items()
        # peft keeps the head as it first was, beside the one that trains.
        if id(tensor) in theirs or ".original_module." in name
    }
    if finetune.weights:
        supplied -= _load_own_part(model, finetune.weights, supplied)
    return model, Pretrained(base, head, outputs, digest_of(*loaded.values()), frozenset(supplied))


def _choose_padding(model: Any, base: Base, head: Head) -> None:
    """A decoder classifies by its last token, which it finds as the last that is no padding."""
    if head == "text" and getattr(model.config, "pad_token_id", None) is None:
        known = (base.tokenizer.pad_token_id, base.tokenizer.eos_token_id, 0)
        model.config.pad_token_id = next(token for token in known if token is not None)


def _load_own_part(model: nn.Module, path: str, supplied: set[str]) -> set[str]:
    """An earlier run's `model.pt`. Returns the names in it."""
    state = model.state_dict()
    stored = stored_weights(path, state)
    own = stored if isinstance(stored, Mapping) else {}
    load_weights(
        model, path, {name: state[name] for name in supplied} | dict(own) if own else stored
    )
    return set(own)
