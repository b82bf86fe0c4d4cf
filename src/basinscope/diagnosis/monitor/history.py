"""The signals of a whole run in a bounded table, whose columns each cover some steps."""

import numpy as np
import xarray as xr

from basinscope.diagnosis.monitor.step_signals import Reading

_MOST_COLUMNS = 400


class History:
    """When the table is full its columns merge in pairs. A spike survives, as the highest loss."""

    def __init__(self, layers: list[str]) -> None:
        self._layers, self._width = layers, 1
        # For each column: the last step and the highest loss; then sums and counts, of the loss
        # and of each layer's update ratio.
        self._columns: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def add(self, reading: Reading) -> None:
        loss = np.nan if reading.loss is None else reading.loss
        self._add_values(reading.step, loss, np.append(loss, reading.update_ratio))

    def resume(self, earlier: xr.Dataset, last_step: int) -> None:
        earlier = earlier.reindex(layer=self._layers).sel(step=slice(last_step))
        columns = (earlier[name].values for name in ("step", "highest_loss", "loss"))
        for step, top, loss, ratios in zip(*columns, earlier["update_ratio"].values, strict=True):
            self._add_values(step, top, np.append(loss, ratios))

    def table(self) -> xr.Dataset:
        """Along `step`, the last of each column. Layers that never moved are left out."""
        highest = np.reshape([each for each, _ in self._columns.values()], (-1, 2))
        totals = [each for _, each in self._columns.values()]
        sums, counts = np.reshape(totals, (-1, 2, 1 + len(self._layers))).swapaxes(0, 1)
        means = np.divide(sums, counts, out=np.full_like(sums, np.nan), where=counts > 0)
        moved = (means[:, 1:] > 0).any(axis=0)
        variables = {
            "loss": ("step", means[:, 0]),
            "highest_loss": ("step", highest[:, 1]),
            "update_ratio": (("step", "layer"), means[:, 1:][:, moved]),
        }
        layers = np.array(self._layers)[moved]
        return xr.Dataset(variables, {"step": highest[:, 0].astype(int), "layer": layers})

    def _add_values(self, step: int, top: float, values: np.ndarray) -> None:
        known = np.isfinite(values)
        highest = np.array([step, top if np.isfinite(top) else np.nan])
        self._merge(highest, np.array([np.where(known, values, 0), known]))
        while len(self._columns) > _MOST_COLUMNS:
            columns, self._columns, self._width = self._columns, {}, 2 * self._width
            for column in columns.values():
                self._merge(*column)

    def _merge(self, highest: np.ndarray, totals: np.ndarray) -> None:
        place = int(highest[0] - 1) // self._width
        if before := self._columns.get(place):
            highest, totals = np.fmax(highest, before[0]), totals + before[1]
        self._columns[place] = highest, totals
