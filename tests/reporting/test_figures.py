import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import torch
import xarray as xr
from torch import nn

import basinscope as bs
from basinscope.errors import BasinscopeError
from basinscope.findings.finding import Finding
from basinscope.formats.results import save
from basinscope.formats.schema import KINDS
from basinscope.reporting.figures import bare_figure, plot, svg_text
from basinscope.reporting.kinds import panels_of
from basinscope.reporting.page import report
from basinscope.reporting.style import new_figure
from basinscope.reporting.surface_3d import scene_of
from tests.formats.test_stored import stored
from tests.reporting.examples import HARD_NUMBERS, bowl, hill, with_floats, with_names

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def drawn_text(figure):
    root = ElementTree.fromstring(svg_text(figure))
    return [text.text for text in root.iter("{http://www.w3.org/2000/svg}text")]


def test_a_band_on_few_examples_is_the_interval_of_that_loss():
    objective = bs.Objective(nn.Linear(2, 1), nn.MSELoss(), (torch.randn(3, 2), torch.randn(3, 1)))
    line, own = bs.line(objective, None, nn.Linear(2, 1), points=3), objective.evaluate()

    def band(result):
        corners = plot(result).axes[0].collections[0].get_paths()[0].vertices
        return np.unique(corners[corners[:, 0] == 0, 1])

    assert band(line) == pytest.approx([float(own.loss_low), float(own.loss_high)], rel=1e-4)
    students = float(own.loss) + 4.303 * float(own.loss_se) * np.array([-1, 1])
    assert band(line.drop_vars(["loss_low", "loss_high"])) == pytest.approx(students, rel=1e-2)


def reading(result):
    return panels_of(result)[0].reading


def test_a_line_shows_its_losses_band_chord_and_barrier():
    figure = plot(hill())
    (axes,) = figure.axes
    lines = {line.get_label(): line.get_xydata() for line in axes.lines}
    np.testing.assert_array_equal(axes.lines[0].get_ydata(), hill().loss)
    np.testing.assert_array_equal(lines["barrier"], [[0.5, 0.5], [0.5, 2.5]])
    np.testing.assert_allclose(lines["chord"][:, 1], 0.5)
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(
        2.5 + 0.196, rel=1e-5
    )
    assert figure.get_supxlabel().replace("\n", " ") == (
        "From sgd.pt to adam.pt the loss rises 2 ± 0.12 above the chord between the ends, "
        "at α = 0.5."
    )


def test_the_scale_is_logarithmic_only_for_positive_losses_that_span_decades():
    def scale(losses):
        return plot(hill().assign(loss=("alpha", losses))).axes[0].get_yscale()

    assert scale([0.01, 1, 5, 1, 0.01]) == "log"
    assert scale([0.1, 1, 5, 1, 0.1]) == scale([-0.01, 1, 5, 1, 0.01]) == "linear"


def test_missing_cells_are_left_out_and_counted_by_their_cause():
    surface = bowl()
    surface["loss"][0, :3] = [np.inf, np.nan, np.nan]
    surface["evaluated"][0, 2] = False
    cells = plot(surface).axes[0].collections[0].get_array()
    np.testing.assert_array_equal(cells.mask, ~np.isfinite(surface.loss))
    assert reading(surface).endswith(
        "2 of 45 points diverged; 1 of 45 points have not been computed."
    )
    assert scene_of(surface)["z"][0][:3] == [None] * 3


def test_interpolated_cells_are_told_from_measured_ones():
    surface = bowl().assign(interpolation_error=0.012)
    surface["evaluated"][1:] = False
    dots = plot(surface).axes[0].lines[0].get_xydata()
    assert dots.tolist() == [[x, -2] for x in surface.x.values]
    assert reading(surface).endswith("between the dots, with an estimated error of 1.2%.")
    assert reading(surface).count("36 of 45 points are interpolated") == 1


@pytest.mark.parametrize("kind", ["line", "profile", "plane", "trajectory"])
def test_an_unfinished_slice_draws(kind):
    whole = stored(kind)
    reached = xr.zeros_like(whole.evaluated)
    reached[:2] = True
    late = [n for n in whole if n.startswith(("anchor_loss", "checkpoint_")) or not whole[n].ndim]
    partial = whole.drop_vars(late).assign(loss=whole.loss.where(reached), evaluated=reached)
    assert "have not been computed" in " ".join(drawn_text(plot(partial)))


def test_the_sharpness_of_several_checkpoints_shares_one_axis():
    tree = stored("compare")
    first, second = (float(tree[f"sharpness_{n}"].eigenvalue[0]) for n in (1, 2))
    (axes,) = bare_figure(panels_of(tree)[-1]).axes
    assert [bar.get_width() for bar in axes.patches] == [first, second]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["a-200", "b-200"]


def test_a_reading_says_whether_the_anchor_is_the_lowest_point():
    assert "has no lower point, and rises to 13" in reading(bowl())
    assert "runs from 0.01 to 13" in reading(bowl().assign(anchor_loss=("anchor", [0.5])))


def test_an_unresolved_estimate_is_given_by_its_bounds_alone():
    density = stored("density").assign(index=0.33, index_low=0.1, index_high=0.6)
    assert "unresolved (10% to 60%)" in reading(density.assign(index_resolved=False))
    assert "33% (10% to 60%)" in reading(density.assign(index_resolved=True))


@pytest.mark.parametrize("numbers", HARD_NUMBERS)
@pytest.mark.parametrize("example", [hill, bowl])
def test_hard_losses_draw(example, numbers):
    result = with_floats(example(), HARD_NUMBERS[numbers])
    texts = drawn_text(plot(result))
    has_nothing = not np.isfinite(result.loss).any()
    assert any("no finite" in text for text in texts) == has_nothing


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_draws_without_numbers_and_with_awkward_names(kind):
    empty = with_floats(stored(kind), HARD_NUMBERS["all NaN"])
    texts = drawn_text(plot(with_names(empty, r"$\no{^$ " + "long" * 60)))
    assert any(text.startswith(r"$\no{^$") for text in texts)


def test_names_are_not_mathematics_whatever_the_users_settings():
    with matplotlib.rc_context({"text.usetex": True, "text.parse_math": False}):
        before = dict(matplotlib.rcParams)
        assert {"$x^2$", "模型_a"} <= set(drawn_text(plot(hill(["$x^2$", "模型_a"]))))
        assert dict(matplotlib.rcParams) == before


def test_a_folder_that_all_names_share_is_left_out():
    assert "From a/last.pt to ab/last.pt" in reading(hill(["runs/a/last.pt", "runs/ab/last.pt"]))


def test_a_tree_has_the_panels_of_its_leaves_in_order():
    leaves = {"line": hill().assign_attrs(title="SGD to Adam"), "a/around": bowl()}
    figure = plot(xr.DataTree.from_dict(leaves))
    assert [part.get_suptitle() for part in figure.subfigs] == ["SGD to Adam", "Loss surface"]


@pytest.mark.parametrize("draw", [lambda result, path: plot(result), report])
@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (hill().loss, "a DataArray"),
        (xr.Dataset(), "it has no kind"),
        (hill().assign_attrs(kind="weather"), "its kind is 'weather'"),
        (hill().drop_vars("loss"), "needs values of 'loss'"),
    ],
)
def test_what_cannot_be_drawn_is_explained(tmp_path, draw, result, cause):
    with pytest.raises(BasinscopeError, match=cause):
        draw(result, tmp_path / "report.html")
    assert not list(tmp_path.iterdir())


def test_a_report_of_given_figures_has_no_script(tmp_path):
    figure, _ = new_figure()
    findings = [Finding("Claim 1", "a < b", "Measured.", "good")]
    report([], tmp_path / "r.html", findings=findings, figures=[("Own", figure, "A reading.")])
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert page.index("a &lt; b") < page.index("A reading.")
    assert "<script" not in page


def test_reporting_a_file_needs_neither_torch_nor_pyplot(tmp_path):
    save(bowl(), tmp_path / "surface.nc")
    script = (
        "import sys, basinscope; basinscope.report('surface.nc', 'report.html');"
        "print([name for name in ('torch', 'matplotlib.pyplot') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).strip() == b"[]"


@pytest.mark.parametrize(("kind", "figures"), [("trace", 0), ("evaluation", 0), ("branches", 1)])
def test_one_number_gets_a_chart_only_where_no_finding_says_it(kind, figures, tmp_path):
    report(stored(kind), tmp_path / "r.html")
    assert (tmp_path / "r.html").read_text(encoding="utf-8").count("<img") == figures


def test_a_caveat_stands_once_at_the_end(tmp_path):
    findings = [Finding(topic, "A.", "B.", action="Do.", caveats=["Beware."]) for topic in "xy"]
    report(hill(), tmp_path / "r.html", findings=findings)
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert page.count("Beware.") == 1
    assert page.index("Do.") < page.index("B.</p>") < page.index("<img") < page.index("Beware.")
