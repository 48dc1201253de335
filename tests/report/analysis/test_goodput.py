import random

import pytest

from durabench.report.analysis.goodput import TrainingJob, best_interval_s, daly_interval_s, goodput

JOB = TrainingJob(mtbf_s=11_135, restart_s=300)


@pytest.mark.parametrize(
    ("stall_s", "interval_s", "share"),
    [(1, 148.6, 0.9604), (10, 465.3, 0.9327), (60, 1116.3, 0.8758)],
)
def test_worked_values(stall_s, interval_s, share):
    assert daly_interval_s(stall_s, JOB.mtbf_s) == pytest.approx(interval_s, abs=0.05)
    assert goodput(interval_s, stall_s, 0, JOB) == pytest.approx(share, abs=5e-5)


def test_saves_never_overlap():
    assert best_interval_s(0.01, 500, JOB) == 500


def test_extremes_stay_between_none_and_all():
    assert goodput(best_interval_s(1e9, 0, JOB), 1e9, 0, JOB) == 0
    assert goodput(best_interval_s(0, 0, JOB), 0, 0, TrainingJob(restart_s=0)) == 1


def test_the_lag_costs_what_it_does_in_a_simulated_job():
    job, interval_s, stall_s, lag_s = TrainingJob(mtbf_s=1000, restart_s=50), 200, 10, 150
    generator = random.Random(0)
    lives_s = [generator.expovariate(1 / job.mtbf_s) for _ in range(100_000)]
    saves = sum(
        max(0, (life - job.restart_s - lag_s) // (interval_s + stall_s)) for life in lives_s
    )
    simulated = saves * interval_s / sum(lives_s)
    assert goodput(interval_s, stall_s, lag_s, job) == pytest.approx(simulated, rel=0.01)
    assert goodput(interval_s, stall_s, 0, job) > simulated * 1.1
