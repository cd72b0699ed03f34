import time

from skysift_core.runtime.progress import ignore_progress
from trainer.engine.budget import TrainingBudget


def test_expired_deadline_exhausts_budget_after_one_step():
    budget = TrainingBudget(10**9, deadline=time.monotonic() - 1, progress=ignore_progress)
    time.sleep(0.002)
    assert budget.used_fraction == 0
    budget.record_step()
    assert budget.used_fraction == 1
