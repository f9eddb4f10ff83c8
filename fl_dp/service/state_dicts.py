"""The mechanisms, and their steps alone, on state dicts that come without a model."""

import copy
import math
from collections.abc import Hashable, Mapping
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fl_dp.base.config.schema import Config
from fl_dp.base.errors import InputError
from fl_dp.privacy.choices import mechanism_of
from fl_dp.privacy.clipping import clip, rounded_inwards
from fl_dp.privacy.mechanism import noised, privatise
from fl_dp.privacy.noise import Gaussian, Laplace, Noise
from fl_dp.privacy.planning import make_plan
from fl_dp.privacy.randomness import SecureStream
from fl_dp.service.manifest import block_settings, parameter_settings

State = TypeVar("State", bound=Mapping[str, Any])
Weights = TypeVar("Weights", bound=Tensor | np.ndarray | np.floating | Mapping[str, Any])


def apply_dp_mechanism(
    trained_state_dict: State,
    dp_config: Mapping[str, Any],
    reference_state_dict: Mapping[str, Any] | None = None,
) -> State:
    """Clip and noise every float of a state dict once. No ledger is charged.

    Integers and text are copied without noise. Put the reference's in their place before you
    release the result: BatchNorm's counter, for one, reveals the size of the data.

    Args:
        trained_state_dict: The trained weights, as tensors or NumPy arrays.
        dp_config: A manifest's `dp` block, or what `resolve_dp_config` returned.
        reference_state_dict: The weights that training started from. The `update_*` mechanisms
            need them.

    Returns:
        A new state dict of the same kind. With DP off it is a plain copy.

    Raises:
        ValueError: `dp_config` is not valid, the reference is missing or does not match, or a
            float is in a form that cannot be noised. A Python float passes only if the reference
            has the same one.
    """
    dp = block_settings(dp_config)
    floats = _Floats(trained_state_dict, reference_state_dict, refuses=mechanism_of(dp).private)
    trained = floats.flat(trained_state_dict)
    if not mechanism_of(dp).private or not floats.sizes:
        return floats.rebuilt(trained)
    plan = make_plan(Config(dp=dp), floats.sizes, [0])
    if reference_state_dict is not None:
        floats.check_reference(reference_state_dict)
        start = floats.flat(reference_state_dict)
    elif plan.mechanism.clips_weights:
        start = torch.zeros_like(trained)
    else:
        raise InputError(
            f"{dp.mechanism} clips the change in the weights, so it needs reference_state_dict: "
            "the weights that training started from."
        )
    return floats.rebuilt(privatise(plan, start, trained, SecureStream()).weights)


def clip_state_dict(
    state_dict: State, clipping_norm: float, clip_scope: str = "per_layer"
) -> State:
    """Scale the floats of a state dict down to a bound on their L2 norm. No noise is added.

    Args:
        state_dict: The weights, as tensors or NumPy arrays.
        clipping_norm: The bound.
        clip_scope: `per_layer` bounds each tensor on its own, and `global` all of them together.

    Returns:
        A clipped copy. If any float is NaN or infinite, all become zero.

    Raises:
        ValueError: The bound or the scope is not valid, or a float is in a form that cannot be
            clipped.
    """
    given = {"clipping_norm": clipping_norm, "clip_scope": clip_scope, "noise_multiplier": 0}
    dp = parameter_settings("post_training_gaussian", given)
    floats = _Floats(state_dict)
    values = floats.flat(state_dict)
    if floats.sizes:
        values, _ = clip(make_plan(Config(dp=dp), floats.sizes, [0]).clipper, values)
    return floats.rebuilt(values, inwards=True)


def add_gaussian_noise(weights: Weights, sigma: float) -> Weights:
    """Add Gaussian noise from a secure source to every float. Nothing is clipped or charged.

    Args:
        weights: A tensor, a NumPy array or a state dict. Tied tensors get the same noise.
        sigma: The standard deviation of the noise on each value.

    Returns:
        A noised copy of the same kind. Integers and text are copied without noise.

    Raises:
        ValueError: `sigma` is negative or not finite, or `weights` holds floats in a form that
            cannot be noised.
    """
    return _noised(weights, _checked_scale(sigma, "sigma"), Gaussian())


def add_laplace_noise(weights: Weights, scale: float) -> Weights:
    """Add Laplace noise from a secure source to every float. Nothing is clipped or charged.

    Args:
        weights: A tensor, a NumPy array or a state dict. Tied tensors get the same noise.
        scale: The Laplace scale of the noise on each value.

    Returns:
        A noised copy of the same kind. Integers and text are copied without noise.

    Raises:
        ValueError: `scale` is negative or not finite, or `weights` holds floats in a form that
            cannot be noised.
    """
    return _noised(weights, _checked_scale(scale, "scale"), Laplace())


def _noised(weights: Any, scale: float, noise: Noise) -> Any:
    if isinstance(weights, Tensor | np.ndarray | np.generic):
        return _noised({"weights": weights}, scale, noise)["weights"]
    floats = _Floats(weights)
    values = floats.flat(weights)
    return floats.rebuilt(noised(noise, SecureStream(), scale, values))


def _checked_scale(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name}={value!r} is not valid. It must be a finite number, at least 0.")
    return float(value)


class _Floats:
    """The floats of a state dict. Entries that view the same memory are one, tied tensor."""

    def __init__(
        self,
        state: Mapping[str, Any],
        public: Mapping[str, Any] | None = None,
        *,
        refuses: bool = True,
    ) -> None:
        """With `refuses`, raise for a float that cannot be noised, unless `public` has it too."""
        if not isinstance(state, Mapping):
            raise InputError(f"A state dict is a mapping, not a {type(state).__name__}.")
        tied: dict[Hashable, list[str]] = {}
        for name, value in state.items():
            if _takes_noise(value):
                if math.prod(value.shape):
                    tied.setdefault(_memory(name, value), []).append(name)
            elif refuses and not (public and _is_same_float(value, public.get(name))):
                _refuse_hidden_floats(name, value)
        self._state = state
        self._groups = list(tied.values())
        self.sizes = [math.prod(state[names[0]].shape) for names in self._groups]

    def check_reference(self, reference: Mapping[str, Any]) -> None:
        for name, *_ in self._groups:
            tensor, shape = reference.get(name), self._state[name].shape
            if not isinstance(tensor, Tensor | np.ndarray | np.generic) or tensor.shape != shape:
                raise InputError(
                    f"reference_state_dict has no tensor {name} of shape {tuple(shape)}. "
                    "Take both state dicts from the same model."
                )
            if not _wide(tensor).isfinite().all():
                raise InputError(
                    f"reference_state_dict holds NaN or infinity in {name}. If that is a "
                    "constant, leave it out of both state dicts."
                )

    def flat(self, state: Mapping[str, Any]) -> Tensor:
        """Concatenate the floats of `state` in float64, which holds any precision exactly."""
        parts = [_wide(state[names[0]]) for names in self._groups]
        return torch.cat(parts) if parts else torch.empty(0, dtype=torch.float64)

    def rebuilt(self, values: Tensor, *, inwards: bool = False) -> Any:
        """Return a copy of the state dict with its floats from `values`. No memory is shared.

        Values that are rounded `inwards` stay within any bound that they were clipped to.
        """
        new: dict[str, Any] = {}
        for names, part in zip(self._groups, values.split(self.sizes), strict=True):
            like = self._state[names[0]]
            new |= dict.fromkeys(names, _like(part.view(like.shape), like, inwards))
        entries = {
            name: new[name] if name in new else copy.deepcopy(value)
            for name, value in self._state.items()
        }
        if not isinstance(self._state, dict):
            kind: Any = type(self._state)
            return kind(entries)
        # A copy keeps the layers' versions, which `load_state_dict` reads.
        rebuilt = copy.copy(self._state)
        rebuilt.update(entries)
        return rebuilt


def _takes_noise(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() and value.layout == torch.strided
    # A subclass, such as a masked array, may hold more than its values.
    is_numpy = type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic)
    return is_numpy and value.dtype.char in "efd"


def _memory(name: str, value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
    if isinstance(value, np.ndarray):
        return value.ctypes.data, value.dtype, value.shape, value.strides
    return (name,)


def _wide(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        value = torch.from_numpy(np.array(value, np.float64))
    return value.detach().cpu().double().reshape(-1)


def _like(values: Tensor, like: Any, inwards: bool) -> Any:
    dtype = like.dtype if isinstance(like, Tensor) else getattr(torch, like.dtype.name)
    values = rounded_inwards(values, dtype) if inwards else values.to(dtype, copy=True)
    if isinstance(like, Tensor):
        return values.to(like.device)
    array = values.numpy().astype(like.dtype)
    return array if isinstance(like, np.ndarray) else array[()]


def _is_same_float(value: Any, other: Any) -> bool:
    return type(value) is type(other) is float and value == other


def _refuse_hidden_floats(name: str, value: Any) -> None:
    if _holds_no_float(value):
        return
    if isinstance(value, Mapping) and any(map(_takes_noise, value.values())):
        raise InputError(
            f"{name} holds tensors of its own, which would get no noise. Pass the model's flat "
            "state dict, not a checkpoint that contains it."
        )
    raise InputError(
        f"{name} is not a real, dense tensor or NumPy array of up to 64 bits, so its numbers would "
        "get no noise. Convert it to one, or leave it out."
    )


def _holds_no_float(value: Any) -> bool:
    """False for any object that cannot be looked into."""
    if isinstance(value, Tensor):
        return not (value.is_floating_point() or value.is_complex() or value.is_quantized)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuSU"
    if value is None or isinstance(value, Integral | str | bytes | torch.dtype | torch.device):
        return True
    if isinstance(value, Mapping):
        return all(map(_holds_no_float, value.items()))
    return isinstance(value, list | tuple | set | frozenset) and all(map(_holds_no_float, value))
