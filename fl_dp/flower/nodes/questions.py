"""Which queries a node answers. Each refusal follows from the request and the policy alone."""

from collections.abc import Sequence

from fl_dp.base.errors import InputError
from fl_dp.data.description.variables import outline_of
from fl_dp.data.limits import check_settings_size
from fl_dp.federation.protocol import Request
from fl_dp.federation.queries import statistics_in
from fl_dp.flower.nodes.examples import DeployedRecipe
from fl_dp.flower.nodes.policy import Policy
from fl_dp.flower.nodes.raw import check_statistics
from fl_dp.flower.nodes.terms import check_query
from fl_dp.privacy.query import Purpose, Statistic
from fl_dp.training.glm.newton import Newton
from fl_dp.training.outputs import outcome_of
from fl_dp.training.private_scores import Losses, Ranks, Ties
from fl_dp.training.recalibration import ResidualSizes, check_suits


def purpose_of(request: Request, recipe: DeployedRecipe) -> Purpose | None:
    query = None if request.query is None else recipe.plan.for_query(request.query).query
    return query and query[1].purpose


def check_question(request: Request, recipe: DeployedRecipe, policy: Policy) -> None:
    form, purpose = recipe.form, purpose_of(request, recipe)
    if purpose is None or purpose not in _purposes(recipe):
        raise InputError(f"A query for {purpose} does not suit these terms.")
    check_query(recipe.plan, purpose, policy)
    check_settings_size("The query", len(request.state))
    statistics = statistics_in(request)
    if form.variables:
        check_statistics(statistics, outline_of(form.variables), describes=purpose == "description")
    elif form.reading and purpose == "preparation":
        check_statistics(statistics, form.reading.outline(form.labels_as))
    elif purpose == "recalibration":
        check_suits(statistics, recipe.network)
    elif not _suit_model(statistics, purpose, recipe):
        raise InputError(f"The statistics are not those of a query for {purpose} of this model.")


def _purposes(recipe: DeployedRecipe) -> list[str]:
    """The terms say which kinds of query there can be, whatever the server calls one."""
    form, outcome = recipe.form, outcome_of(recipe.network)
    if form.text is not None:
        return []
    if not form.has_model:
        return ["preparation", *["description"] * bool(form.variables)]
    suits = {
        "recalibration": True,
        "baseline": outcome == "survival",
        "coefficients": recipe.config.is_glm,
        "evaluation": outcome is not None and form.held_out > 0,
    }
    return [purpose for purpose, does in suits.items() if does]


def _suit_model(statistics: Sequence[Statistic], purpose: Purpose, recipe: DeployedRecipe) -> bool:
    if purpose == "evaluation":
        return all(isinstance(each, Ranks | Losses | Ties | ResidualSizes) for each in statistics)
    source = "outputs" if purpose == "baseline" else "inputs"
    width = 1 if purpose == "baseline" else recipe.network.layout.shapes[0][1]
    return all(
        isinstance(each, Newton)
        and each.source == source
        and {len(each.coefficients), *map(len, each.basis)} == {len(each.ends) + 1 + width}
        for each in statistics
    )
