"""Who is attacked: pairs of a unit that was trained on and one like it that was held out."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from fl_dp.data.datasets import labels_in
from fl_dp.data.examples import AnyExamples, Data, Examples, Partition, Records, located, opened
from fl_dp.data.people import Persons
from fl_dp.data.splits import Mask, Rows
from fl_dp.experiments.preparation import Setup
from fl_dp.privacy.guarantee import Unit


@dataclass(frozen=True)
class Candidates:
    """Of n pairs, pair i has the member i and the non-member n + i.

    A row is one of `pool`, which has the training rows and then the held-out ones.
    """

    setup: Setup
    unit: Unit
    pool: AnyExamples
    # Each row's candidate, or -1.
    of_rows: Rows
    # The client that holds each pair's member.
    clients: Rows

    @property
    def pairs(self) -> int:
        return len(self.clients)

    @cached_property
    def rows(self) -> Rows:
        """The rows of all candidates."""
        return np.flatnonzero(self.of_rows >= 0)

    def setup_with(self, included: Mask) -> Setup:
        """Return the run with the `included` one of each pair in the member's place.

        All other training rows stay where they are.
        """
        setup, data, plan = self.setup, self.setup.data, self.setup.recipe.plan
        clients, size = _holders(setup, len(self.pool)), len(data.train)
        candidates = self.of_rows[self.rows]
        clients[self.rows] = np.where(
            included[candidates], self.clients[candidates % self.pairs], -1
        )
        # In the run's own order, so that the same seed gives much the same batches.
        order, held = np.zeros(len(self.pool), np.int64), setup.rows.rows
        order[held[held < size]] = np.flatnonzero(held < size)
        places = np.zeros(self.pairs, np.int64)
        places[self.of_rows[self.rows[self.rows < size]]] = order[self.rows[self.rows < size]]
        order[self.rows[self.rows >= size]] = places[candidates[self.rows >= size] - self.pairs]
        rows = np.flatnonzero(clients >= 0)
        rows = rows[np.argsort(order[rows], kind="stable")]

        units, holders, persons = np.arange(len(rows)), clients[rows], None
        if plan.by_person:
            _, firsts, of_rows = np.unique(_persons(data)[0][rows], True, True)
            units, holders = np.arange(len(firsts)), holders[firsts]
            persons = Persons(of_rows, [""] * len(firsts))
        else:
            # A blank keeps the place of each row that was dropped.
            blanks = setup.rows.holders()[held == size]
            units = np.append(units, np.full(len(blanks), len(rows)))
            holders = np.append(holders, blanks)
        sizes = np.bincount(holders, minlength=len(setup.partition))
        division = Partition(
            units[np.argsort(holders, kind="stable")], np.append(0, sizes.cumsum())
        )
        return replace(
            setup,
            recipe=replace(setup.recipe, plan=replace(plan, client_sizes=sizes)),
            data=replace(data, train=self.pool[rows], persons=persons),
            partition=division,
        )


def choose_candidates(setup: Setup, took_part: Mask, generator: np.random.Generator) -> Candidates:
    """Pair as many units as can be, at random among those of one kind.

    The unit is the one that the split held out whole, since only then do both sides differ by
    nothing but membership. Members come from the clients that `took_part`.
    """
    data, size = setup.data, len(setup.data.train)
    holders = _holders(setup, size + len(data.held_out))
    unit, units, kinds = _units(setup, holders)
    units = np.where(np.append(took_part[holders[:size]], np.ones(len(data.held_out))), units, -1)
    firsts = np.unique(units, return_index=True)[1]
    firsts = generator.permutation(firsts[(units[firsts] >= 0) & (kinds[firsts] >= 0)])

    # A key is a unit's kind, and its number among those of that kind on its side.
    sides, keys = [], []
    for side in (firsts[firsts < size], firsts[firsts >= size]):
        side = side[np.argsort(kinds[side], kind="stable")]
        numbers = np.arange(len(side)) - np.searchsorted(kinds[side], kinds[side])
        sides.append(side)
        keys.append(kinds[side] * len(units) + numbers)
    _, own, others = np.intersect1d(keys[0], keys[1], return_indices=True)
    chosen = np.append(sides[0][own], sides[1][others])
    # The last entry serves the rows of no unit.
    candidates = np.full(units.max(initial=0) + 2, -1)
    candidates[units[chosen]] = np.arange(len(chosen))
    return Candidates(setup, unit, _pooled(data), candidates[units], holders[sides[0][own]])


def _holders(setup: Setup, count: int) -> Rows:
    """Return the client that trains on each of the pool's rows, or -1."""
    held, holders = setup.rows, np.full(count, -1)
    is_real = held.rows < len(setup.data.train)
    holders[held.rows[is_real]] = held.holders()[is_real]
    return holders


def _units(setup: Setup, holders: Rows) -> tuple[Unit, Rows, Rows]:
    """Return the unit, and for each of the pool's rows its unit and its kind, or -1 for none."""
    data, size = setup.data, len(setup.data.train)
    kinds = np.zeros(len(holders), np.int64)
    if (others := _held_out_clients(setup)) is not None:
        return "client", np.append(holders[:size], len(setup.partition) + others), kinds
    if data.owners is not None and data.held_out_sites is not None:
        kinds = np.append(holders[:size], data.held_out_sites)
    if data.persons is not None:
        persons, is_single = _persons(data)
        return "person", np.where(is_single, persons, -1), kinds
    if data.owners is None and (labels := _classes(data)) is not None:
        # A partition may follow the classes, and a test set may have other shares of them.
        kinds = labels
    return "example", np.arange(len(holders)), kinds


def _held_out_clients(setup: Setup) -> Rows | None:
    """Return a number for each held-out row's client, if none of those trains."""
    data = setup.data
    if setup.recipe.config.data.split == "clients" and data.held_out_owners is not None:
        return data.held_out_owners
    names = data.held_out_clients
    if data.owners is None or not names or names.keys() & data.client_names:
        return None
    owners = np.zeros(len(data.held_out), np.int64)
    for number, rows in enumerate(names.values()):
        owners[rows] = number
    return owners


def _persons(data: Data) -> tuple[Rows, Mask]:
    """Return each row's person, and whether they are known to be at one site and on one side."""
    own, held = data.persons, data.held_out_persons
    assert own is not None
    if held is None:
        persons = np.append(own.of_rows, len(own) + np.arange(len(data.held_out)))
        return persons, np.zeros(len(persons), bool)
    names = [*own.names, *held.names]
    persons, counts = np.append(own.of_rows, len(own) + held.of_rows), Counter(names)
    return persons, np.array([counts[name] == 1 for name in names])[persons]


def _classes(data: Data) -> Rows | None:
    own = data.known_labels
    if not data.classes or own is None or own.numel() != len(data.train):
        return None
    held = labels_in(opened(data.held_out), "test_data")
    if held.numel() != len(data.held_out):
        return None
    return np.concatenate([labels.long().flatten().numpy() for labels in (own, held)])


def _pooled(data: Data) -> AnyExamples:
    train, held = data.train, data.held_out
    if isinstance(train, Examples) and isinstance(held, Examples):
        return Examples(
            torch.cat([train.inputs, held.inputs]), torch.cat([train.targets, held.targets])
        )
    listed = [each for each in (train, held) if isinstance(each, Records) and each.are_listed]
    if len(listed) == 2:
        # Engines have quicker ways with plain lists.
        places = (located(each.source, row) for each in listed for row in each.rows.tolist())
        return Records.of([items[place] for items, place in places])
    sets = [
        TensorDataset(each.inputs, each.targets)
        if isinstance(each, Examples)
        else Subset(each.source, each.rows.tolist())
        for each in (train, held)
    ]
    return Records.of(ConcatDataset(sets))
