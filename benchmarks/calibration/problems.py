"""Does `inspect` name a planted problem with its module, and stay silent on healthy networks?

Run `python -m benchmarks.calibration.problems`. The thresholds were set on the cases of
`--development`; the default cases only judge them.
"""

import argparse
from fnmatch import fnmatchcase

import torch

from basinscope.diagnosis.problems.problem_search import ProblemSearch
from basinscope.diagnosis.trees import Diagnosis
from basinscope.objective.landscape import landscape_of
from basinscope.runtime.timing import Budget
from basinscope.weights.points import NamedWeights
from benchmarks.calibration.problem_cases import broken, healthy
from benchmarks.calibration.problem_models import DEVELOPMENT, JUDGED


def search_of(case, setting):
    """The first stage of `inspect`, on fixed numbers of examples so that no timing matters."""
    torch.manual_seed(setting.seed)
    landscape = landscape_of(case.build())
    diagnosis = Diagnosis("inspect", landscape, Budget(1e6, landscape.device))
    search = ProblemSearch(diagnosis, NamedWeights(landscape.point(), "model"))
    search.run(loss_examples=1024, examples=256)
    if search.fixable:
        search.try_fixes(examples=256, steps=40)
    return search.problems(), diagnosis.results, diagnosis.left_out


def is_right(case, problems):
    """Whether the planted kind is reported, and the first module that it names is at fault."""
    if case.kind is None:
        return not problems
    return any(
        problem.kind == case.kind
        and (
            not case.where
            or any(fnmatchcase(name, p) for name in problem.where[:1] for p in case.where)
        )
        for problem in problems
    )


def count_right(cases, setting):
    right, tried = 0, []
    for case in cases:
        problems, _, left_out = search_of(case, setting)
        right += is_right(case, problems)
        tried += [each.tried for each in problems if each.kind == case.kind and each.tried]
        found = "; ".join(f"{each.kind} {each.where[:1]}" for each in problems) or "nothing"
        mark = "ok  " if is_right(case, problems) else "MISS"
        print(f"{mark} {case.name}: {found}", *left_out, flush=True)
    if tried:
        print(
            f"Tried fixes with a gain above zero: {sum(t.low > 0 for t in tried)} of {len(tried)}"
        )
    return right


def main(setting=JUDGED):
    faulty, sound = broken(setting), healthy(setting)
    found, silent = count_right(faulty, setting), count_right(sound, setting)
    print(f"Planted problems found, with the right module: {found} of {len(faulty)}")
    print(f"Healthy networks with a problem reported: {len(sound) - silent} of {len(sound)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--development", action="store_true", help="run the development cases")
    main(DEVELOPMENT if parser.parse_args().development else JUDGED)
