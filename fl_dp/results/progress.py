"""What the terminal shows during a run: a bar, or plain lines when it is not a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fl_dp.privacy.combinations import takes_default_noise
from fl_dp.privacy.guarantee import epsilon_text
from fl_dp.privacy.plan import PrivacyPlan
from fl_dp.privacy.planning import DEFAULT_EPSILON
from fl_dp.results.advice import planning_notes
from fl_dp.results.folder import Row
from fl_dp.results.scores import Scores, headline_text


def epsilons_text(server: float | None, public: float | None) -> str:
    return f"ε server {epsilon_text(server)}, public {epsilon_text(public)}"


def announce(plan: PrivacyPlan) -> None:
    planned, schedule = plan.planned(), plan.sampler
    print(
        f"Clients: {schedule.population:,}, with {schedule.per_round:,} a round. "
        f"dp={plan.dp.mechanism}, {plan.dp.trust} trust. "
        f"Planned {epsilons_text(planned.server.epsilon, planned.public.epsilon)}",
        flush=True,
    )
    if plan.noise:
        print(_noise_text(plan), *planning_notes(plan), flush=True)
    if deployment := plan.projected:
        projected = deployment.planned()
        print(
            "That ε, and each round's, is the simulated model's own. Its average gets the noise of "
            f"{deployment.sampler.population:,} clients at "
            f"{epsilons_text(projected.server.epsilon, projected.public.epsilon)}",
            flush=True,
        )


def _noise_text(plan: PrivacyPlan) -> str:
    text = f"The noise is {'secret' if plan.dp.secure_rng else 'seeded'}"
    chosen = plan.projected or plan
    if not takes_default_noise(chosen.dp):
        return f"{text}."
    return (
        f"{text}, and by default that for ε={DEFAULT_EPSILON:g} against the "
        f"{chosen.calibrated_against}. dp.target_epsilon asks for another."
    )


@contextmanager
def progress(completed: int, rounds: int) -> Iterator[Callable[[Row, Scores], None]]:
    """Yield the function to call with each round's row, and its scores if it has any."""
    console = Console()
    if not console.is_interactive:
        yield lambda row, scores: print(
            f"Round {row['round']}/{rounds}  {_figures(row, scores)}", flush=True
        )
        return
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=console, refresh_per_second=4) as bar:
        task = bar.add_task("", total=rounds, completed=completed)
        yield lambda row, scores: bar.update(
            task, completed=row["round"], description=_figures(row, scores)
        )


def _figures(row: Row, scores: Scores) -> str:
    epsilons = epsilons_text(row["epsilon_server"], row["epsilon_public"])
    return f"{headline_text(scores)}  {epsilons}" if scores else epsilons
