"""The optimizer: a Runge-Kutta gradient, then one ordinary step of the base."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from basinscope.errors import BasinscopeError
from basinscope.optim import refusals
from basinscope.optim.control import STATE_KEY, StepSizeControl, rates_scaled
from basinscope.optim.side_effects import Buffers, holders, live_modules
from basinscope.optim.stages import PROBES, Gradient, Stages, assign, gradient_of, norm
from basinscope.optim.tableaus import METHODS, Tableau, tableau_of
from basinscope.runtime.devices import reuse_freed_memory
from basinscope.runtime.switches import RandomState
from basinscope.runtime.torch_internals import set_up_wrapper


def _forwarded(name: str) -> Any:
    # Looked up at each use, because the base's load_state_dict replaces these objects.
    return property(
        lambda self: getattr(self.base, name),
        lambda self, value: setattr(self.base, name, value),
        doc=f"The base optimizer's `{name}`.",
    )


class RungeKutta(Optimizer):
    """Take Runge-Kutta steps on the gradient flow with any first-order optimizer.

    A gradient step is Euler's method on the gradient flow. With Heun's method and rate h,

        g₁ = ∇L(θ)      g₂ = ∇L(θ − h g₁)      ḡ = (g₁ + g₂) / 2

    and the base then takes one ordinary step with ḡ (Im, Tao and Branson, 2016, arXiv:1612.04010).
    Every stage sees the same batch and the same random numbers, and buffers such as batch-norm
    statistics end as after the first stage alone.

    Parameters
    ----------
    base_optimizer : torch.optim.Optimizer
        The optimizer that takes the step, such as SGD or Adam. Its groups and state are shared.
    method : str or Tableau
        "euler", "midpoint", "heun", "ralston", "rk4", or the coefficients of your own method.
    probe : {"gradient", "update"}
        Where the later gradients are taken: along −h g₁, or along the step that the base would
        take, with its momentum and preconditioner.
    tolerance : float, optional
        Turns on step-size control. The scheduled rate is multiplied by `multiplier` ≤ 1, which
        keeps ‖ḡ − g₁‖ / ‖g₁‖ near this value, and a step that would be unstable is skipped.
    model : torch.nn.Module, optional
        The module whose buffers are put back between stages. By default these are all the modules
        that the closure calls.

    Attributes
    ----------
    base : torch.optim.Optimizer
        The optimizer that was wrapped.
    tableau : Tableau
        The coefficients of the method.
    stage : int
        The index of the stage under way, for closures that log.

    Examples
    --------
    >>> weight = torch.ones(1, requires_grad=True)
    >>> optimizer = bs.optim.RungeKutta(torch.optim.SGD([weight], lr=0.5), "heun")
    >>> def closure():
    ...     optimizer.zero_grad()
    ...     loss = weight.square().sum() / 2
    ...     loss.backward()
    ...     return loss
    >>> optimizer.step(closure).item(), weight.item()
    (0.5, 0.625)
    """

    param_groups = _forwarded("param_groups")
    state = _forwarded("state")
    defaults = _forwarded("defaults")

    def __init__(
        self,
        base_optimizer: Optimizer,
        method: str | Tableau = "heun",
        *,
        probe: Literal["gradient", "update"] = "gradient",
        tolerance: float | None = None,
        model: nn.Module | None = None,
    ) -> None:
        if isinstance(base_optimizer, RungeKutta):
            raise BasinscopeError("The base is a RungeKutta already. Wrap its .base instead.")
        if model is not None and not isinstance(model, nn.Module):
            raise BasinscopeError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
        self.tableau = tableau_of(method)
        refusals.check_base(base_optimizer)
        refusals.check_probe(base_optimizer, probe)
        if tolerance is not None:
            refusals.check_control(base_optimizer, self.tableau, probe, tolerance)
        self.base = base_optimizer
        self.probe = probe
        self.model = model
        self._control = None if tolerance is None else StepSizeControl(float(tolerance))
        self._start()

    def _start(self) -> None:
        reuse_freed_memory()  # Or the heap shrinks between stages, which costs a tenth on a CPU.
        self.stage = 0
        self._owners: list[nn.Module] | None = None
        set_up_wrapper(self, self.base)

    @property
    def multiplier(self) -> float:
        """What step-size control multiplies the scheduled rate by. Without control it is 1.

        Examples
        --------
        >>> base = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> optimizer = bs.optim.RungeKutta(base, tolerance=0.3)
        >>> optimizer.multiplier
        1.0
        """
        return self._control.multiplier if self._control else 1.0

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Call the closure once for each stage, and update the weights.

        Parameters
        ----------
        closure : callable
            Clears the gradients, computes the loss of one batch, calls `backward` and returns the
            loss. It is required. Draw the batch outside it, so that every stage sees the same.

        Returns
        -------
        object
            What the closure returned at the first stage, which is the loss before the step.
        """
        refusals.check_call(closure)
        refusals.check_lightning([self.model, *refusals.lightning_modules(closure)])
        assert closure is not None
        if self.tableau.stages == 1:
            return self._euler_step(closure)
        loss, gradient, multiplier = self._runge_kutta_gradient(closure)
        if gradient is not None:
            assign(self._parameters(), gradient)
            with rates_scaled(self.base, multiplier):
                self.base.step()
            torch.clear_autocast_cache()
        return loss

    def _euler_step(self, closure: Callable[[], Any]) -> Any:
        with torch.enable_grad():
            loss = closure()
        gradient_of(self._parameters())  # refuses the same gradients as the other methods
        self.base.step()
        torch.clear_autocast_cache()
        return loss

    def _runge_kutta_gradient(
        self, closure: Callable[[], Any]
    ) -> tuple[Any, Gradient | None, float]:
        """The first loss, ḡ (None for a rejected step) and the multiplier it was taken at."""
        multiplier, control = self.multiplier, self._control
        stages = Stages(
            self.base, self.tableau, PROBES[self.probe], multiplier, compare=control is not None
        )
        loss = self._run(stages, closure)
        taken = not control or control.judge(norm(stages.beyond_euler), stages.first_norm)
        return loss, stages.combined if taken else None, multiplier

    def _run(self, stages: Stages, closure: Callable[[], Any]) -> Any:
        given = [self.model] if self.model is not None else refusals.lightning_modules(closure)
        devices = {parameter.device for parameter in stages.parameters}
        before = RandomState(devices), Buffers(given or self._owners or ())
        final = before
        try:
            with nullcontext() if given else before[1].watching():
                loss = stages.evaluate(0, closure)
                modules = given or self._with_owners(before[1].modules)
                after_first = RandomState(devices), Buffers(modules)
                for stage in range(1, self.tableau.stages):
                    self.stage = stage
                    stages.move_to(stage)
                    for state in before:
                        state.restore()
                    stages.evaluate(stage, closure)
            if not given:
                before[1].restore()  # for modules that only a later stage called
            final = after_first
        finally:
            self.stage = 0
            stages.move_back()
            assign(stages.parameters, {})
            for state in final:
                state.restore()
        return loss

    def _with_owners(self, called: list[nn.Module]) -> list[nn.Module]:
        """Compiled functions call their modules unobserved; then search for them, once."""
        if self._owners is None:
            weights = [p for p in self._parameters() if isinstance(p, nn.Parameter)]
            unobserved = weights and not holders(called, weights)
            self._owners = holders(live_modules(), weights) if unobserved else []
        return called + self._owners

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, as the base optimizer does.

        Parameters
        ----------
        set_to_none : bool
            True removes the gradients, and False fills them with zeros.
        """
        self.base.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of parameters to the base optimizer.

        Parameters
        ----------
        param_group : dict
            The tensors under "params", and any settings of their own, such as "lr".

        Examples
        --------
        >>> optimizer = bs.optim.RungeKutta(torch.optim.SGD(model.parameters(), lr=0.1))
        >>> optimizer.add_param_group({"params": nn.Linear(10, 2).parameters(), "lr": 0.01})
        >>> [group["lr"] for group in optimizer.base.param_groups]
        [0.1, 0.01]
        """
        self.base.add_param_group(param_group)
        self._owners = None

    def state_dict(self) -> dict[str, Any]:
        """Give the optimizer's state, to save in a checkpoint.

        Returns
        -------
        dict
            The base's state dict, plus the key "step_size_control" when `tolerance` is set.

        Examples
        --------
        >>> base = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> optimizer = bs.optim.RungeKutta(base, tolerance=0.3)
        >>> sorted(optimizer.state_dict())
        ['param_groups', 'state', 'step_size_control']
        """
        extra = {STATE_KEY: self._control.state_dict()} if self._control else {}
        return self.base.state_dict() | extra

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a saved state.

        Parameters
        ----------
        state_dict : dict
            What `state_dict` gave, or a state dict of the base optimizer alone.

        Examples
        --------
        >>> optimizer = bs.optim.RungeKutta(torch.optim.SGD(model.parameters(), lr=0.1))
        >>> optimizer.load_state_dict(torch.optim.SGD(model.parameters(), lr=0.5).state_dict())
        >>> optimizer.param_groups[0]["lr"]
        0.5
        """
        control = self._control and self._control.loaded(state_dict.get(STATE_KEY))
        self.base.load_state_dict({k: v for k, v in state_dict.items() if k != STATE_KEY})
        self._control = control

    def __getstate__(self) -> dict[str, Any]:
        names = ("base", "tableau", "probe", "model", "_control")
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def __repr__(self) -> str:
        method = next((n for n, known in METHODS.items() if known == self.tableau), self.tableau)
        tolerance = self._control and self._control.tolerance
        return f"RungeKutta({self.base!r}, {method!r}, probe={self.probe!r}, {tolerance=})"
