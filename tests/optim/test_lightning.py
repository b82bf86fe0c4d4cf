import copy

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader

from basinscope import BasinscopeError
from basinscope.optim import RungeKutta
from tests.optim.problems import BASES, problem

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore")


def optimizer_of(model):
    return RungeKutta(BASES["adam"](model.parameters()), probe="update", tolerance=0.3)


class Module(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net, self.stages = net, []

    def training_step(self, batch, index):
        self.stages.append(self.optimizers().stage)
        torch.manual_seed(self.global_step)
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return optimizer_of(self)


def fit(net, batch, checkpoint=None, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = lightning.Trainer(accelerator="cpu", enable_checkpointing=False, **quiet, **options)
    trainer.fit(Module(net), DataLoader([batch] * 2, batch_size=None), ckpt_path=checkpoint)
    return trainer


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_resumed_fit_equals_the_plain_loop(precision, tmp_path):
    model, inputs, targets = problem(torch.float32)
    plain, resumed = copy.deepcopy(model), copy.deepcopy(model)
    options = {"precision": precision, "gradient_clip_val": 0.5}
    fit(model, (inputs, targets), max_epochs=1, **options).save_checkpoint(tmp_path / "half.ckpt")
    trainer = fit(resumed, (inputs, targets), tmp_path / "half.ckpt", max_epochs=2, **options)
    assert trainer.lightning_module.stages == [0, 1, 0, 1]

    def closure():
        plain.zero_grad()
        with torch.autocast("cpu", enabled=precision == "bf16-mixed"):
            loss = F.cross_entropy(plain(inputs), targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)

    optimizer = optimizer_of(plain)
    for step in range(4):
        torch.manual_seed(step)
        optimizer.step(closure)
    assert_close(resumed.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_accumulation_is_refused():
    model, *batch = problem(torch.float32)
    with pytest.raises(BasinscopeError, match="accumulate_grad_batches=2"):
        fit(model, batch, max_epochs=1, accumulate_grad_batches=2)


def test_float16_is_refused():
    model, *batch = problem(torch.float32)
    # On a CPU the Trainer swaps "16-mixed" for bfloat16, so build what it builds on a GPU.
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
    plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    with pytest.raises(BasinscopeError, match="16-mixed"):
        fit(model, batch, max_epochs=1, plugins=[plugin])
