"""The committed results belong to today's cpu scale, and the docs page repeats them."""

import shutil

from basinscope.studies.planning import plan_study
from tools.optimizer_study_page import PAGE, RECORDS, updated_page


def test_the_committed_records_stand_in_for_their_runs(tmp_path):
    shutil.copytree(RECORDS, tmp_path / "experiments")
    plan = plan_study("optimizers", scale="cpu", out=tmp_path)
    recorded = {step.experiment.name for step in plan.steps if step.recorded}
    assert recorded and recorded == {folder.name for folder in RECORDS.iterdir()}


def test_the_page_is_up_to_date():
    assert PAGE.read_text(encoding="utf-8") == updated_page()
