"""Every switch that holds for the whole process, with the reason for flipping it.

Each is a context manager that holds one re-entrant lock while it is flipped. Without it, a second
thread would save the flipped state as the original, and restore that for good. So threads take
turns, and a block must never wait for another thread that may flip a switch.

The functions import torch themselves, since drawing a stored result must work without it.
"""

from __future__ import annotations

import os
import random
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

import numpy as np

if TYPE_CHECKING:
    import torch

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child does not have the thread that held the lock.
    os.register_at_fork(after_in_child=lambda: globals().update(_lock=threading.RLock()))


class RandomState:
    """The global generators of torch, NumPy and Python, and those of `devices`, as they are now."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        import torch

        self._generator, self._cpu = torch.default_generator, torch.get_rng_state()
        self.backends = {d: torch.get_device_module(d) for d in devices if d.type != "cpu"}
        self._devices = [backend.get_rng_state(d) for d, backend in self.backends.items()]
        self._numpy: Any = np.random.get_state(legacy=False)
        self._python = random.getstate()

    def restore(self) -> None:
        self._generator.set_state(self._cpu)
        for (device, backend), state in zip(self.backends.items(), self._devices, strict=True):
            backend.set_rng_state(state, device)
        np.random.set_state(self._numpy)
        random.setstate(self._python)

    def values(self) -> list[Any]:
        """Equal for two states unless a number was drawn between them."""
        arrays = [self._cpu, *self._devices, *self._numpy["state"].values()]
        return [self._python, *(np.asarray(array).tobytes() for array in arrays)]


@contextmanager
def seeded(seed: int | None, *devices: torch.device, lock: bool = True) -> Iterator[None]:
    """Seed the global generators, which a user's code draws from, and put them back afterwards.

    With None they are only put back. `lock=False` is for a block that waits on files, downloads or
    other threads. Its draws repeat only if no other thread draws meanwhile.
    """
    import torch

    with _lock if lock else nullcontext(), ExitStack() as undo:
        undo.callback((before := RandomState(devices)).restore)
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            for device, backend in before.backends.items():
                backend.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        yield


@contextmanager
def _replaced(changes: Iterable[tuple[Any, str, Any]]) -> Iterator[ExitStack]:
    """Set each (owner, attribute, value). Further switches may go on the stack that it yields."""
    with _lock, ExitStack() as undo:
        for owner, name, value in changes:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield undo


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Turn off autocast and TF32, whose three digits would drown small differences.

    Autocast belongs to a thread, so on most processors this needs no lock.
    """
    import torch

    backends: Any = torch.backends
    with ExitStack() as undo:
        if device.type == "cuda":
            undo.enter_context(_lock)
        if hasattr(backends, "fp32_precision"):
            if any(each.fp32_precision not in ("none", "ieee") for each in _kernels(device.type)):
                undo.enter_context(_exact_kernels())
        elif device.type == "cuda":
            tf32 = [(each, "allow_tf32", False) for each in (backends.cudnn, backends.cuda.matmul)]
            undo.enter_context(_replaced(tf32))
        with torch.autocast(device.type, enabled=False):
            yield


def _kernels(device_type: str) -> tuple[Any, ...]:
    """The kinds of kernel whose `fp32_precision` can be set."""
    import torch

    backends: Any = torch.backends
    return {
        "cuda": (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn),
        "cpu": (backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn),
    }.get(device_type, ())


@contextmanager
def _exact_kernels() -> Iterator[None]:
    """Set PyTorch's newer interface and its older one, which raises an error if they disagree.

    Models read the older one, as `cudnn.flags` does around a CTC loss.
    """
    import torch

    backends: Any = torch.backends
    kernels = (*_kernels("cuda"), *_kernels("cpu"))
    # Parents first, so that a kernel then shows its own value and not an inherited one.
    changes = [(each, "fp32_precision", "none") for each in (backends, backends.cudnn)]
    changes += [(each, "fp32_precision", "ieee") for each in kernels]
    with _lock, ExitStack() as undo:
        for each in kernels:
            undo.callback(_inherit_unless, each, each.fp32_precision)
        undo.enter_context(_replaced(changes))
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        allowed = True  # If reading it raises, it disagrees with the kernels, which are exact.
        with suppress(RuntimeError):
            allowed = backends.cudnn.allow_tf32
        undo.callback(setattr, backends.cudnn, "allow_tf32", allowed)
        backends.cudnn.allow_tf32 = False
        yield


def _inherit_unless(kernels: Any, precision: str) -> None:
    """cuDNN starts in a state that shows "tf32" and yet inherits, which cannot be set again."""
    if kernels.fp32_precision != precision:
        kernels.fp32_precision = "none"


@contextmanager
def never_autocast(device: torch.device) -> Iterator[None]:
    """`full_precision` for a model's own code. Accelerate, for one, autocasts inside `forward`."""
    import torch

    def only_elsewhere(*arguments: Any) -> None:
        enable(*arguments[:-1], arguments[-1] and threading.get_ident() != thread)

    with _lock, full_precision(device):
        thread, enable = threading.get_ident(), cast(Any, torch.set_autocast_enabled)
        with _replaced([(torch, "set_autocast_enabled", only_elsewhere)]):
            yield


@contextmanager
def arithmetic(device: torch.device, precision: str, *, wide: bool = False) -> Iterator[None]:
    """Run a model in "bfloat16", as mixed-precision training does, in "tf32", or else exactly.

    The matrices of a `wide` one repay a kernel that takes longer to start.
    """
    import torch

    if precision == "bfloat16":
        # The cache would hold on to weights that have since been overwritten.
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
            yield
        return
    backends: Any = torch.backends
    kernels = (backends.cudnn, backends.cuda.matmul) if precision == "tf32" else ()
    # The switch for oneDNN would also allow TF32 in another thread's work on a GPU.
    reroutes = wide and device.type == "cpu" and not torch.cuda.is_initialized()
    with (
        never_autocast(device),
        _replaced((each, "allow_tf32", True) for each in kernels),
        _products_by_onednn() if reroutes and _onednn_keeps_float32() else nullcontext(),
    ):
        yield


@contextmanager
def _products_by_onednn() -> Iterator[None]:
    """On AMD's processors it is twice as fast as MKL. PyTorch takes it only with leave to round."""
    import torch

    with _exact_kernels():
        torch.set_float32_matmul_precision("medium")
        yield


@cache
def _onednn_keeps_float32() -> bool:
    """It can use that leave only on Intel's AMX and on Arm. A product confirms that it does not."""
    import torch

    features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    if not features.get("avx512_bf16") or features.get("amx_tile", True):
        return False
    matrix = torch.linspace(1, 2, 512**2, dtype=torch.float32, device="cpu").view(512, 512)
    with _products_by_onednn():
        return torch.equal(matrix @ torch.eye(512, dtype=torch.float32, device="cpu"), matrix)


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """Let a model that was written for one precision make its own tensors in another."""
    import torch

    with _lock, ExitStack() as undo:
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype)
        yield


def _uncompiled() -> Any:
    """Run compiled code as plain Python. Call it with the lock held, since it acts at once."""
    import torch

    from basinscope.runtime.torch_internals import compiler_is_loaded

    return torch.compiler.set_stance("force_eager") if compiler_is_loaded() else nullcontext()


@contextmanager
def twice_differentiable_kernels(*, cudnn: bool = True) -> Iterator[None]:
    """Swap flash attention, compiled code and the like for forms that have a second derivative.

    cuDNN's recurrent layers have none either. A torch function mode would be tidier than replacing
    attributes, but is not in force when a checkpointed block runs again in the backward pass.
    """
    from torch.nn.attention import SDPBackend, sdpa_kernel

    from basinscope.runtime.torch_internals import STAND_INS

    with _replaced(STAND_INS) as stack, sdpa_kernel(SDPBackend.MATH), _uncompiled():
        if not cudnn:
            stack.enter_context(without_cudnn())
        yield


def without_cudnn() -> AbstractContextManager[Any]:
    """cuDNN refuses the backward pass of a recurrent layer that ran in evaluation mode."""
    from torch.backends import cudnn

    return _replaced([(cudnn, "enabled", False)])


@contextmanager
def unfused_layers(*, recurrent: bool) -> Iterator[None]:
    """Turn off the kernels that hide a whole transformer or recurrent layer in one operation.

    The compiler is off too, or a compiled model would have it compile the recorder.
    """
    from torch.backends import cudnn, mha, mkldnn

    backends = [mkldnn, cudnn] if recurrent else []
    with _replaced((each, "enabled", False) for each in backends) as undo, _uncompiled():
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        yield


@contextmanager
def quiet_vmap() -> Iterator[None]:
    """Where `vmap` must loop over an operation, it says so at each call, at times on stderr."""
    from basinscope.runtime.torch_internals import set_vmap_fallback_warning

    with _lock, ExitStack() as undo:
        undo.callback(set_vmap_fallback_warning, True)
        set_vmap_fallback_warning(False)
        yield


@contextmanager
def ignoring_warnings(message: str = "", category: type[Warning] = Warning) -> Iterator[None]:
    """Hide warnings about our own trials: those whose start matches `message`, or all of them."""
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message, category)
        yield


@contextmanager
def drawing_settings(values: Any) -> Iterator[None]:
    """Change Matplotlib's settings, which no argument of a figure can override."""
    import matplotlib

    with _lock, matplotlib.rc_context(values):
        yield


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables, the only way to configure the processes that Ray starts."""
    with _lock, ExitStack() as undo:
        undo.callback(os.environ.update, {n: os.environ[n] for n in values if n in os.environ})
        for name, value in values.items():
            os.environ[name] = value
            undo.callback(os.environ.pop, name, None)
        yield


@contextmanager
def kept_settings() -> Iterator[None]:
    """Put back whatever a user's whole program sets. It starts with gradients, and uncompiled."""
    import torch

    from basinscope.runtime import torch_internals

    cudnn, cuda, device = torch.backends.cudnn, torch.backends.cuda, torch.get_default_device()
    flags = [(cudnn, name) for name in ("enabled", "benchmark", "deterministic", "allow_tf32")]
    with _lock, warnings.catch_warnings(), np.errstate(), ExitStack() as undo:
        undo.callback(os.environ.update, variables := dict(os.environ))
        undo.callback(lambda: [os.environ.pop(name) for name in set(os.environ) - set(variables)])
        if hasattr(torch.backends, "fp32_precision"):
            undo.enter_context(_exact_kernels())
        else:
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        undo.enter_context(_replaced((*flag, getattr(*flag)) for flag in flags))
        for kind in ("flash", "mem_efficient", "math", "cudnn"):
            is_enabled = getattr(cuda, f"{kind}_sdp_enabled")()
            undo.callback(getattr(cuda, f"enable_{kind}_sdp"), is_enabled)
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        undo.callback(torch.set_anomaly_enabled, torch.is_anomaly_enabled())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch_internals.restore_default_device, device)
        undo.enter_context(default_dtype(torch.get_default_dtype()))
        undo.enter_context(torch.enable_grad())
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        yield


@contextmanager
def pickled_by_value(cloudpickle: Any, modules: Iterable[ModuleType]) -> Iterator[None]:
    """Have `cloudpickle` send the code of these modules, which a worker may be unable to import."""
    with _lock, ExitStack() as undo:
        known = cloudpickle.list_registry_pickle_by_value()
        for module in modules:
            if module.__name__ not in known:
                cloudpickle.register_pickle_by_value(module)
                undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
