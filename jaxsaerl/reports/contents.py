"""What a report says, and in which order."""

from collections.abc import Iterator, Mapping, Sequence

from jaxsaerl.reports.adaptation import adaptation
from jaxsaerl.reports.baselines import Baselines
from jaxsaerl.reports.comparison import aggregate, improvements
from jaxsaerl.reports.curves import learning_curves, surrogate_accuracy
from jaxsaerl.reports.document import Block, Document, Figure, Heading, Section, Warnings
from jaxsaerl.reports.finding import Study
from jaxsaerl.reports.grouping import Results, differences, seed_notes
from jaxsaerl.reports.scores import every_run, final_scores, reported_numbers, shortfall
from jaxsaerl.reports.targets import Targets, time_to_target

_FEW_SEEDS = 5
# Drawing is most of the time that a report on a whole suite of games takes.
_MOST_ENVS_FULLY_DRAWN = 20


def compose(
    studies: Sequence[Study],
    everything: Sequence[Results],
    labels: Sequence[str],
    baselines: Mapping[str, Baselines],
    targets: Targets,
    warnings: Sequence[str],
) -> Document:
    scored = [results for results in everything if results.scores]
    # A task family's return after adaptation is not the same kind of score as a game's.
    compared = [results for results in scored if not results.is_meta] or scored
    overall = [
        *aggregate(compared, baselines, labels),
        *improvements(compared, labels, targets.label),
    ]
    sections = [Section("Overall", overall)] if overall else []
    brief = len(everything) > _MOST_ENVS_FULLY_DRAWN
    for results in everything:
        details = [
            *time_to_target(results, baselines[results.env], targets, labels),
            *surrogate_accuracy(results, labels),
        ]
        blocks = [
            Warnings(list(seed_notes(results))),
            *adaptation(results),
            Heading("Scores at the end of meta-training" if results.is_meta else "Final scores"),
            *final_scores(results, baselines[results.env]),
            *reported_numbers(results, baselines[results.env]),
            *learning_curves(results, baselines[results.env], labels),
            *(block for block in details if not (brief and isinstance(block, Figure))),
        ]
        sections.append(Section(results.env, blocks))
    title = studies[0].title if len(studies) == 1 else "Report"
    opening = [*_introduction(studies, everything), Warnings(warnings), every_run(everything)]
    return Document(title, opening, sections)


def cautions(everything: Sequence[Results]) -> Iterator[str]:
    """What a reader must know before any number."""
    runs = [run for results in everything for group in results.groups.values() for run in group]
    if incomplete := shortfall(runs):
        yield f"Not every run is complete: {incomplete}. The sections name the seeds."
    for results in everything:
        yield from differences(results)


def _introduction(studies: Sequence[Study], everything: Sequence[Results]) -> Iterator[Block]:
    for study in studies:
        words = [f"{study.title}:" if len(studies) > 1 else "", study.note]
        if text := " ".join(filter(None, [*words, study.scale and f"Scale: {study.scale}."])):
            yield text.removesuffix(":")
    runs = sum(len(results.runs) for results in everything)
    text = f"{_counted(runs, 'run')} on {_counted(len(everything), 'environment')}."
    text += " Brackets and bands are 95% intervals, and one seed gives none."
    if any(1 < len(s) < _FEW_SEEDS for results in everything for s in results.scores.values()):
        text += f" Bootstrap intervals from fewer than {_FEW_SEEDS} seeds tend to be too narrow."
    if len(everything) > _MOST_ENVS_FULLY_DRAWN:
        text += " With so many environments, targets and surrogates have tables but no figures."
    yield text


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
