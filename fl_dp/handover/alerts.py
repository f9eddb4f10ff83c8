"""What the reader of a statement must learn first."""

from fl_dp.handover.ended import EndedRun

_LARGE_EPSILON, _LARGE_DELTA = 10, 1e-3


def bars_to_release(run: EndedRun) -> list[str]:
    """Why the model has no guarantee to rely on. An export refuses any of these."""
    found = []
    if not run.noised:
        found.append(
            "It was trained with no noise, or too little to bound the loss, so it has no privacy "
            "guarantee. Train it again with a mechanism and dp.target_epsilon."
        )
    elif run.seeded:
        found.append(
            "Its noise is seeded: whoever has or guesses the run's settings can subtract it, so "
            "the ε of this run protects nobody. Train it again with dp.secure_rng=true."
        )
    if run.record["status"] == "failed":
        found.append(
            "Its run failed, and the cause may bear on the guarantee or depend on the data. Mend "
            "that, and resume the run."
        )
    if not run.noised:
        return found
    found += [bar for bar in dict.fromkeys(note.kind.bar for note in run.notes) if bar]
    if run.prepared_from_data and not any(note.kind.in_preparation for note in run.notes):
        found.append(
            "Which of its columns hold numbers was read from the data, which the ε does not cover. "
            "Train it again with a schema of public facts as data.schema."
        )
    # A named client whose size is private can lose rows, and move nobody else's.
    sizes_show = run.mechanism.sizes_are_public or run.settings.get("partition.name") != "natural"
    if run.noted("dropped_rows") and sizes_show:
        found.append(
            "Its clients' sizes count as public, and follow which rows had a missing value. Train "
            "it again with data.stratify=false or, for text, with data.missing=impute and a label "
            "in every row."
        )
    return found


def cautions(run: EndedRun) -> list[str]:
    """What leaves the guarantee standing, but weaker than it looks."""
    privacy, found = run.record["privacy"], []
    if run.record["status"] == "interrupted":
        found.append(
            "The run was interrupted. The ε is what it had spent, and rises if it resumes."
        )
    if not run.noised:
        return found
    if run.record["projection"]:
        found.append(
            "This model comes from a small simulation of a larger deployment, with less noise than "
            "the projected ε needs. Only its own ε applies to it."
        )
    if weak := [name for name in privacy if (privacy[name]["epsilon"] or 0) > _LARGE_EPSILON]:
        found.append(
            f"The ε against the {' and the '.join(weak)} is above {_LARGE_EPSILON}, and promises "
            "little or nothing."
        )
    delta = privacy["public"]["delta"]
    if delta >= _LARGE_DELTA or (delta and run.noted("large_delta")):
        found.append(
            f"δ is large: it allows each {privacy['public']['unit']} a chance of {delta:g} of "
            "being exposed outright."
        )
    if any(stated["claimed_by"] for stated in privacy.values()):
        found.append(
            "The noise is the trainers' own, and so is the claim of its privacy loss. fl-dp only "
            "added it up, and has not proved it."
        )
    if run.noted("simulated_masks"):
        found.append(
            "Secure aggregation was simulated. The ε against the server holds only for one that "
            "sees nothing but the sum, which this run did not enforce."
        )
    if run.mechanism.clips_weights:
        found.append("The mechanism, which adds noise to the trained weights, is experimental.")
    if run.record["guarantee_revision"] < 2:
        found.append(
            "fl-dp 0.1 made this result. It overstated the guarantee of a model that writes to its "
            "inputs or keeps data in a plain attribute, which a result cannot show."
        )
    if run.settings.get("finetune.weights"):
        found.append(
            "Training began from stored weights, which the ε takes for public. It does not cover "
            "the data that made them. If that was this data, their own guarantee counts too, and "
            "a run with seeded or no noise has none."
        )
    return found
