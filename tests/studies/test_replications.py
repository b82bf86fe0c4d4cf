from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from basinscope.studies.planning import plan_study
from basinscope.studies.replications.outliers import count_outliers
from basinscope.studies.replications.parents import Parent, shifted


@pytest.mark.slow
def test_the_smoke_scale_measures_every_claim(tmp_path):
    config = {"edge_seeds": 1, "seeds": 1, "merged": 2, "edge": {"every": 60}}
    plan = plan_study("replications", scale="smoke", out=tmp_path, config=config)
    found = {each.name: each.conclude(plan.settings, plan.store) for each in plan.study.experiments}
    assert [each.claims[0].id for each in found.values()] == [
        "edge",
        "rebasin",
        "repair",
        "outliers",
    ]
    start, level = (found["edge"].claims[0].checks[n].estimate.value for n in (1, 0))
    assert start > 0 and 0.8 < level < 1.2  # The sharpness is held at the limit.
    spectrum = found["outliers"].datasets["spectra"].squeeze()
    count = spectrum.outliers.item()
    gaps = spectrum.eigenvalue.values[:count] / spectrum.eigenvalue.values[1 : count + 1]
    assert gaps.argmax() == count - 1 and 0 < spectrum.bulk < 1

    # The reported scores are those of the stored weights and of their plain mean.
    parent = Parent("repair", plan.settings.repair, 0)
    first, second = (replace(parent, seed=seed).weights(plan.store) for seed in (0, 1))
    model, (images, labels) = parent.model(), parent.data("test")
    model.load_state_dict({name: (first[name] + second[name]) / 2 for name in first})
    reported = found["repair"].datasets["scores"].held_out_loss.sel(network="plain").item()
    assert reported == pytest.approx(F.cross_entropy(model(images), labels).item(), rel=1e-5)


def test_outliers_end_at_the_widest_ratio_and_not_the_widest_difference():
    assert count_outliers(np.array([100, 40, 20, 1, 0.9, 0.8, 0, -0.1])) == 3


def test_images_are_shifted_by_up_to_two_pixels_each_way():
    images = torch.zeros(500, 1, 9, 9)
    images[..., 4, 4] = 1
    places = {tuple(each) for each in shifted(images).nonzero()[:, 2:].tolist()}
    assert places == {(row, column) for row in range(2, 7) for column in range(2, 7)}
