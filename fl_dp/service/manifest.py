"""Reading a manifest's `dp` block. Whatever could turn DP off by accident is refused."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

from fl_dp.base.config.schema import Config, DpConfig, validated
from fl_dp.base.errors import InputError
from fl_dp.data.limits import check_nesting
from fl_dp.privacy.choices import MECHANISMS, experimental_warning, mechanism_of
from fl_dp.privacy.planning import make_plan

_KEYS = ("enabled", "mode", "mechanism", "parameters")
_ON_MODES = ("aftertraining", "after_training")
_OFF_MODES = ("disabled", "none", "off", "false")
# Those that act on trained weights, which is all that the service hands them.
_MECHANISMS = [name for name, m in MECHANISMS.items() if m.private and not m.clips_examples]
_ALIASES = {
    "gaussian": "post_training_gaussian",
    "laplace": "post_training_laplace",
    "update": "update_gaussian",
}
_DEFAULT_MECHANISM = "post_training_gaussian"
_DEFAULT_PARAMETERS = {
    "clipping_norm": 1.0,
    "noise_multiplier": 0.5,
    "laplace_scale": None,
    "clip_scope": "global",
}


class Runtime(Protocol):
    def get_manifest_key(self, key: str, default: Any, /) -> Any: ...


def resolve_dp_config(runtime: Runtime | None = None) -> dict[str, Any]:
    """Read and check the `dp` block of a manifest.

    Args:
        runtime: An object whose `get_manifest_key(key, default)` reads the manifest. Without a
            runtime, or without a block, DP is off.

    Returns:
        The block with full names and defaults filled in, as `apply_dp_mechanism` takes it. Its
        keys are `enabled`, `mode`, `mechanism` and `parameters`.

    Raises:
        ValueError: A key is unknown, a value is not valid, or it is unclear whether DP is on.
    """
    dp = manifest_settings(_block(runtime))
    if not mechanism_of(dp).private:
        return {"enabled": False, "mode": "disabled", "mechanism": "none", "parameters": {}}
    parameters = {key: getattr(dp, key) for key in _DEFAULT_PARAMETERS}
    return {
        "enabled": True,
        "mode": "afterTraining",
        "mechanism": dp.mechanism,
        "parameters": {key: value for key, value in parameters.items() if value is not None},
    }


def stated_block(runtime: Runtime | None) -> Any:
    """Return the `dp` block for a round, in which a forgotten block must not mean "off"."""
    if (block := _block(runtime)) is None or block == {}:
        lack = "There is no runtime" if runtime is None else "The manifest has no dp block"
        raise InputError(
            f"{lack}, so the raw weights would be submitted. Pass a runtime whose manifest has "
            '"dp": {"enabled": true, "mechanism": "update_gaussian"}, or, to submit them with no '
            'protection, "dp": {"enabled": false}.'
        )
    return block


def _block(runtime: Runtime | None) -> Any:
    block = {} if runtime is None else runtime.get_manifest_key("dp", {})
    check_nesting("The manifest's dp block", block)
    return block


def manifest_settings(block: Any) -> DpConfig:
    """Return `block_settings`, and print a warning if the mechanism is experimental."""
    dp = block_settings(block)
    if experimental := experimental_warning(dp):
        print(f"Warning: {experimental}", flush=True)
    return dp


def block_settings(block: Any) -> DpConfig:
    """Convert a `dp` block to the simulator's settings, with local trust and secure noise."""
    if not _is_enabled(known_keys(block, _KEYS, "dp")):
        return DpConfig(mechanism="none", secure_rng=True)
    stated = block.get("mechanism", _DEFAULT_MECHANISM)
    mechanism = _ALIASES.get(_name(stated), _name(stated))
    if mechanism not in _MECHANISMS:
        raise InputError(
            f"dp.mechanism={stated!r} is not known. Choose one of {', '.join(_MECHANISMS)}."
        )
    given = known_keys(block.get("parameters", {}), _DEFAULT_PARAMETERS, "dp.parameters")
    return parameter_settings(mechanism, given, "dp.parameters.")


def parameter_settings(mechanism: str, given: Mapping[str, Any], prefix: str = "") -> DpConfig:
    values: dict[str, Any] = {**_DEFAULT_PARAMETERS, **given}
    values |= {"mechanism": mechanism, "clip_scope": _name(values["clip_scope"])}
    dp = validated(DpConfig, values | {"secure_rng": True}, prefix)
    if getattr(dp, mechanism_of(dp).noise_key) is None:
        raise InputError(
            f"{prefix}laplace_scale is missing, and {mechanism} does not use noise_multiplier. "
            "Set it."
        )
    # The plan refuses what floating point cannot carry, whatever the model.
    make_plan(Config(dp=dp), [1], [0])
    return dp


def known_keys(values: Any, known: Collection[str], where: str) -> Mapping[str, Any]:
    """Check that `values` is a mapping with none but the `known` keys, and return it."""
    listed = ", ".join(known)
    if not isinstance(values, Mapping):
        raise InputError(f"{where}={values!r} is not valid. It must be a mapping of {listed}.")
    for key in values:
        if key not in known:
            raise InputError(f"{where}.{key} is not a known key. The keys are {listed}.")
    return values


def _is_enabled(block: Mapping[str, Any]) -> bool:
    mode = _name(block.get("mode"))
    if "mode" in block and (block["mode"] is None or mode not in _ON_MODES + _OFF_MODES):
        raise InputError(f"dp.mode={block['mode']!r} is not known. Use afterTraining or disabled.")
    if block and "enabled" not in block and "mode" not in block:
        raise InputError("dp has neither enabled nor mode. Set dp.enabled to true or false.")
    enabled = block.get("enabled", mode in _ON_MODES)
    if not isinstance(enabled, bool):
        raise InputError(f"dp.enabled={enabled!r} is not valid. Use true or false, without quotes.")
    return enabled


def _name(value: Any) -> str:
    return str(value).strip().lower().replace("-", "_")
