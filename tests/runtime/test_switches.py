import os
import random
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import matplotlib
import numpy as np
import pytest
import torch
import torch.utils.checkpoint

import basinscope as bs
from basinscope.runtime import switches
from basinscope.slices.evaluation import strategies
from tests.cases import CASES

HAS_KERNEL_FLAGS = hasattr(torch.backends, "fp32_precision")
needs_kernel_flags = pytest.mark.skipif(not HAS_KERNEL_FLAGS, reason="needs a newer torch")
SWITCHES = {
    "seeds": partial(switches.seeded, 3),
    "dtype": partial(switches.default_dtype, torch.float64),
    "second derivatives": partial(switches.twice_differentiable_kernels, cudnn=False),
    "unfused": partial(switches.unfused_layers, recurrent=True),
    "warnings": switches.ignoring_warnings,
    "environment": partial(switches.environment, {"HOME": "elsewhere", "BASINSCOPE_NEW": "1"}),
    "drawing": partial(switches.drawing_settings, {"svg.hashsalt": "flipped"}),
    "reduced": partial(switches.arithmetic, torch.device("cuda"), "tf32"),
    "tf32": partial(switches.full_precision, torch.device("cuda")),
}


def process_state():
    return [
        switches.RandomState([]).values(),
        torch.get_default_dtype(),
        torch.utils.checkpoint.CheckpointFunction,
        torch.nn.functional.hardsigmoid,
        torch.backends.cuda.flash_sdp_enabled(),
        torch.backends.mha.get_fastpath_enabled(),
        torch.backends.mkldnn.enabled,
        torch.backends.cudnn.enabled,
        [each.fp32_precision for each in switches._kernels("cuda")]
        if HAS_KERNEL_FLAGS
        else [torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32],
        list(warnings.filters),
        dict(os.environ),
        matplotlib.rcParams["svg.hashsalt"],
    ]


@pytest.mark.parametrize("name", SWITCHES)
def test_a_second_thread_cannot_restore_the_flipped_state(name):
    """Without the lock, the second thread would enter after the first and leave after it."""
    before, entered, left = process_state(), threading.Event(), threading.Event()

    def second():
        with SWITCHES[name]():
            entered.set()
            left.wait(10)

    with ThreadPoolExecutor(1) as pool:
        with SWITCHES[name](), SWITCHES[name]():
            flipped, future = process_state(), pool.submit(second)
            overlapped = entered.wait(0.05)
        left.set()
        future.result()
    assert flipped != before
    assert not overlapped
    assert process_state() == before


@pytest.mark.parametrize("name", SWITCHES)
def test_an_error_leaves_the_process_as_it_was(name):
    before = process_state()
    with pytest.raises(KeyError), SWITCHES[name]():
        raise KeyError
    assert process_state() == before


def test_blocks_that_may_wait_long_hold_no_other_thread_up():
    def flip():
        with switches.ignoring_warnings():
            return True

    precision = switches.full_precision(torch.device("cpu"))
    with ThreadPoolExecutor(1) as pool, switches.seeded(0, lock=False), precision:
        assert pool.submit(flip).result(timeout=10)


@pytest.mark.parametrize("draw", [random.random, np.random.rand, partial(torch.rand, ())])
def test_each_generator_is_seeded_and_its_draws_are_noticed(draw):
    before = switches.RandomState([]).values()
    with switches.seeded(None):
        draw()
        assert switches.RandomState([]).values() != before
    with switches.seeded(1):
        first = draw()
    assert switches.RandomState([]).values() == before
    draw()
    with switches.seeded(1):
        assert draw() == first


def test_only_the_named_warnings_are_ignored():
    with pytest.warns() as seen, switches.ignoring_warnings("slow", UserWarning):
        warnings.warn("slow path", stacklevel=1)
        warnings.warn("other", stacklevel=1)
        warnings.warn("slow too", FutureWarning, stacklevel=1)
    assert [str(each.message) for each in seen] == ["other", "slow too"]


def test_measurements_in_threads_agree_and_leave_no_switch_flipped():
    objective = CASES["mlp"]().objective()

    def products(_=None):
        matrix = bs.hessian(objective, dtype=torch.float64)
        return [matrix @ torch.ones(matrix.size).double() for _ in range(10)][-1]

    expected, before = products(), process_state()
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(found, expected) for found in pool.map(products, range(6)))
    assert process_state() == before


PRECISIONS = """
import itertools, torch
from basinscope.runtime.switches import full_precision
b = torch.backends
kernels = b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn
older = (lambda: b.cudnn.allow_tf32, lambda: b.cuda.matmul.allow_tf32,
         torch.get_float32_matmul_precision)

def read(getter):
    try:
        return getter()
    except RuntimeError:
        return "raises"

def state():
    places = (b, b.cudnn, *kernels, b.mkldnn.matmul, b.mkldnn.conv)
    return [each.fp32_precision for each in places] + [read(getter) for getter in older]

settings = [
    "b.fp32_precision = 'ieee'; b.cuda.matmul.allow_tf32 = True",
    "b.cudnn.allow_tf32 = False", "b.cudnn.allow_tf32 = True",
    "b.cuda.matmul.allow_tf32 = True", "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('high')", "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'none'", "b.cudnn.fp32_precision = 'tf32'",
    "b.cudnn.conv.fp32_precision = 'ieee'", "b.cuda.matmul.fp32_precision = 'tf32'",
]
for setting in itertools.chain(*itertools.product(settings, repeat=2)):
    exec(setting)
    before = state()
    with full_precision(torch.device("cuda")):
        for getter, given in zip(older, before[-3:]):
            assert read(getter) != "raises" or given == "raises", before
        if before[-3] != "raises":
            with b.cudnn.flags(enabled=False):
                pass
        assert {each.fp32_precision for each in kernels} <= {"ieee", "none"}, before
    assert state() == before, (before, state())
"""


@needs_kernel_flags
def test_a_model_may_read_the_older_tf32_flags_however_tf32_was_set():
    """In a process of its own, since PyTorch cannot be put back into its first state."""
    done = subprocess.run([sys.executable, "-c", PRECISIONS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_loss_that_vmap_loops_over_prints_nothing(capfd, monkeypatch):
    monkeypatch.setattr(strategies, "LEAST_SECONDS", 0)
    monkeypatch.setattr(strategies, "GAIN", float("inf"))
    monkeypatch.setattr(strategies, "_SMALL_BATCH_SECONDS", float("inf"))
    case = CASES["mlp"]()
    case.loss = torch.nn.functional.multi_margin_loss
    with warnings.catch_warnings(action="error"):
        surface = bs.surface(case.objective(), points=13)
    assert "points at once" in surface.attrs["evaluator"]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("shape", [(2, 4096, 2), (64, 768, 3072), (3, 256, 256, 256)])
@needs_kernel_flags
def test_the_kernels_for_wide_models_keep_every_digit_and_leave_no_switch_set(shape):
    *stack, rows, inner, columns = shape
    left, right = torch.randn(*stack, rows, inner), torch.randn(*stack, inner, columns)
    exact, before = left.double() @ right.double(), torch.backends.mkldnn.matmul.fp32_precision
    with switches.arithmetic(torch.device("cpu"), "float32", wide=True):
        assert (left @ right - exact).norm() < 1e-5 * exact.norm()
    assert torch.backends.mkldnn.matmul.fp32_precision == before
    assert torch.get_float32_matmul_precision() == "highest"
