"""What `fl-dp policy` checks before a node serves: its ledger, and that all it lists trains."""

import os
import warnings
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from fl_dp.base.config.schema import (
    ClientsConfig,
    Config,
    DataConfig,
    DpConfig,
    FinetuneConfig,
    LoraConfig,
    TrainConfig,
)
from fl_dp.base.errors import InputError, cause_of, warn
from fl_dp.data.examples import Records
from fl_dp.data.tables.columns import matches
from fl_dp.data.tables.files import read_table
from fl_dp.data.tables.persons import repeated_id
from fl_dp.federation.client import PrivateClient
from fl_dp.flower.nodes.examples import Form, checked_examples, node_columns
from fl_dp.flower.nodes.installed import form_for, operators_own, settings_of
from fl_dp.flower.nodes.policy import Entry, OperatorsFault, Policy, name_of
from fl_dp.flower.nodes.terms import node_recipe
from fl_dp.privacy.clipping import Diagnostics
from fl_dp.privacy.ledger.releases import KIND
from fl_dp.privacy.ledger.store import State, Store, key_file, read_key
from fl_dp.results.setup_advice import repeats_advice
from fl_dp.training.models import build_model
from fl_dp.training.preparation import check_scores_tokens
from fl_dp.training.tasks.feeds import FedTask

_TEXTS_TRAINED = 8


def inspect_ledger(policy: Policy) -> State | None:
    """The verified state, or None before first use. Raises for one that the node would refuse."""
    path = Path(policy.ledger)
    key = key_file(path)
    # In this order: a node that is starting makes the ledger first.
    has_key, has_ledger = os.path.lexists(key), os.path.lexists(path)
    if not has_ledger and not has_key:
        return None
    if not has_ledger:
        raise InputError(
            f"The ledger {path} is missing, but its key {key} is there. "
            "Put the ledger back: a new one would forget what was spent."
        )
    state = Store.inspect(path, read_key(path) if has_key else None)
    if state.kind != KIND:
        raise InputError(
            f"The ledger {path} counts {state.kind}, not {KIND}. Give each ledger its own path."
        )
    if not has_key:
        raise InputError(
            f"The key {key} of the ledger {path} is missing. "
            "Put it back: the ledger cannot be verified without it."
        )
    if (counted := state.account["unit"]) not in (None, unit := policy.unit):
        raise InputError(
            f"The ledger {path} counts ε for one {counted}, and the policy's mechanisms protect "
            f"one {unit}. Allow the earlier mechanisms, or give these a ledger of their own."
        )
    return state


def rehearse(policy: Policy) -> int:
    """Try all that a policy lists on its data, and count the examples. Nothing is released.

    A model need not suit every task, so each entry must train with one partner at least. Built-in
    models need not: all are listed by default, and `cnn` suits images alone.
    """
    try:
        forms = {form.labels_as: form for form in (form_for(t, policy) for t in policy.tasks)}
    except OperatorsFault as fault:
        raise InputError(str(fault)) from None
    counts = [len(checked_examples(policy, form)) for form in forms.values()]
    protects_rows = policy.protects_examples and not policy.person
    if protects_rows and policy.input_shape is None and policy.header is not False:
        with suppress(InputError), warnings.catch_warnings(action="ignore"):
            columns = read_table(
                Path(policy.data or ""), DataConfig(label=policy.label, text=policy.text)
            )
            if column := repeated_id(columns):
                warn(repeats_advice(column, f'person = "{column}"'))
    if policy.is_raw and not policy.raw:
        _check_decimal_mark(policy, next(iter(forms.values())))
        policy = _with_models_built(policy)
    pairs = list(product(policy.models, policy.tasks))
    for model in (entry for entry in policy.models if not isinstance(entry, str)):
        _train_with_any(policy, [(model, task, "fedavg") for task in policy.tasks])
    for task in policy.tasks:
        _train_with_any(policy, [(model, task, "fedavg") for model in policy.models])
    for algorithm in policy.algorithms:
        _train_with_any(policy, [(*pair, algorithm) for pair in pairs])
    return counts[0]


def _check_decimal_mark(policy: Policy, form: Form) -> None:
    """Refuse numbers that a survey would take for words."""
    if policy.decimal is not None:
        return
    for parts in node_columns(policy, form, rows_apart=False).values():
        marked = matches((first := parts[0]).text(), r"^[+-]?[\d.]*,\d+([.,]\d+)*$")
        if marked.sum() > (~first.missing()).sum() / 10:
            remedy = 'Set decimal = "comma" or "point" in the policy.'
            raise first.refusal(marked, f"is no plain number. {remedy}")


def _with_models_built(policy: Policy) -> Policy:
    """Only a survey finds a table's number of inputs, so a model of one's own cannot be trained."""
    for model in (entry for entry in policy.models if not isinstance(entry, str)):
        try:
            with operators_own(policy):
                build_model(model, (1,), 2, 0)
        except OperatorsFault as fault:
            raise InputError(f"With model {name_of(model)}: {fault}") from None
    return replace(policy, models=[m if isinstance(m, str) else "linear" for m in policy.models])


def _train_with_any(policy: Policy, choices: list[tuple[Entry, Entry, Entry]]) -> None:
    faults = []
    for choice in choices:
        try:
            return _train(policy, *map(settings_of, choice))
        except (Exception, SystemExit) as error:
            cause = str(error) if isinstance(error, OperatorsFault) else cause_of(error)
            model, task, algorithm = map(name_of, choice)
            faults.append(f"With model {model}, task {task} and algorithm {algorithm}: {cause}")
    raise InputError(faults[0] if faults else "The policy lists no model. Add one.")


def _train(
    policy: Policy, model: dict[str, Any], task: dict[str, Any], algorithm: dict[str, Any]
) -> None:
    noise, mechanism = policy.min_noise, next(iter(policy.mechanisms), DpConfig.mechanism)
    config = Config(
        data=DataConfig(person=policy.person),
        model=model,
        task=task,
        algorithm=algorithm,
        clients=ClientsConfig(count=1),
        # Small steps, so that what is not finite is the code's doing.
        train=TrainConfig(lr=1e-6),
        dp=DpConfig(mechanism, noise_multiplier=noise, laplace_scale=noise),
    )
    if policy.text is not None:
        policy, adapted = replace(policy, models=[model]), FinetuneConfig(lora=LoraConfig(rank=1))
        config = replace(config, model={"name": "huggingface"}, finetune=adapted)
    recipe = node_recipe(config, policy)
    seen, examples = Diagnostics(), checked_examples(policy, recipe.form)
    if task_with_feed := recipe.network.fed_task:
        # Training on all would take long, so the others are only tokenised.
        _check_tokens(task_with_feed, texts := getattr(examples, "examples", examples))
        check_scores_tokens(recipe.network, [texts], "the examples")
        examples = examples[:_TEXTS_TRAINED]
    client = PrivateClient(recipe, examples, 0, diagnostics=seen)
    client.fit(recipe.network.initial, {"round": 1})
    if seen.example_error or seen.non_finite:
        raise InputError(
            f"{seen.example_error or 'Training gave NaN or infinity'}. A node would count that as "
            "zero, and tell no one. Correct the code or the data."
        )


def _check_tokens(task: FedTask, texts: Records) -> None:
    for number, example in enumerate(texts.read(), 1):
        try:
            task.encoded(example)
        except InputError as error:
            raise InputError(f"Example {number}: {error}") from None
