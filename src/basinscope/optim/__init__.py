"""Runge-Kutta steps around any first-order `torch.optim` optimizer."""

from basinscope.optim.runge_kutta import RungeKutta
from basinscope.optim.tableaus import METHODS, Tableau

__all__ = ["METHODS", "RungeKutta", "Tableau"]
