"""Write the table of problems in docs/inspect.md from the checks: python -m tools.checks_table"""

from basinscope.diagnosis.problems.check import all_checks
from tools.results_page import BLOCK, table
from tools.results_page import PAGE as RESULTS_PAGE

PAGE = RESULTS_PAGE.with_name("inspect.md")


def with_table(page):
    rows = [[check.kind, check.rule, check.names] for check in all_checks()]
    written = table(["Kind", "It is reported when", "`where`"], rows)
    return BLOCK.sub(lambda found: f"{found[1]}\n{written}\n{found[3]}", page)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
