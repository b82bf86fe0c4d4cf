"""The committed results belong to today's scales, and the docs' pages repeat them."""

import shutil

import pytest

from basinscope.studies.planning import plan_study
from tools.study_pages import CLAIMS, Page

pytestmark = pytest.mark.parametrize("page", [*map(Page, CLAIMS)], ids=list(CLAIMS))


def test_the_committed_records_stand_in_for_their_runs(page, tmp_path):
    for folder in page.folder.iterdir():
        out = shutil.copytree(folder, tmp_path / folder.name)
        plan = plan_study(page.study, scale=folder.name, out=out)
        recorded = {step.experiment.name for step in plan.steps if step.recorded}
        assert recorded and recorded == {each.name for each in (out / "experiments").iterdir()}


def test_the_committed_searches_are_of_todays_settings(page):
    for folder in page.folder.iterdir():
        assert {each.name for each in folder.glob("runs/*")} <= page.searches(folder.name)


def test_the_page_is_up_to_date(page):
    assert page.path.read_text(encoding="utf-8") == page.updated()
