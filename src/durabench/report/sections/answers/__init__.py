"""The first screen of a report: five answers, in the order in which a user needs them."""

from durabench.report.analysis.goodput import DEFAULT_JOB, TrainingJob
from durabench.report.analysis.recommendations import recommend
from durabench.report.blocks import Section, sections_of
from durabench.report.load.results import Results
from durabench.report.sections.answers.costs import how_often_to_save, what_a_save_costs
from durabench.report.sections.answers.not_tested import what_was_not_tested
from durabench.report.sections.answers.plain_save import what_plain_save_loses
from durabench.report.sections.answers.what_to_use import what_to_use


def answers(results: Results, job: TrainingJob = DEFAULT_JOB) -> list[Section]:
    """Return the answers that these results can give. Three of the five need timings."""
    recommendations = recommend(results)
    timed = bool(recommendations)
    return sections_of(
        {
            "What to use": what_to_use(recommendations, results),
            "What plain torch.save loses": what_plain_save_loses(results.safety, timed),
            "What a save costs": what_a_save_costs(recommendations, results.safety),
            "How often to save (projected)": how_often_to_save(
                recommendations, results.safety, job
            ),
            "What was not tested": what_was_not_tested(results),
        }
    )
