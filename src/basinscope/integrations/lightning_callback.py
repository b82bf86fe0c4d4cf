"""`Monitor` as a callback of Lightning's Trainer."""

from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor

from basinscope.diagnosis.monitor.monitor import Monitor, MonitorOptions, Record
from basinscope.errors import BasinscopeError
from basinscope.objective.landscape import ObjectiveLike

try:
    from lightning.pytorch import Callback
except ImportError as error:
    raise ImportError("This callback needs: pip install lightning") from error


class MonitorCallback(Callback):
    """Give alarms and track sharpness while Lightning's `Trainer` trains.

    It runs a `Monitor`, and sends records and alarms to the trainer's loggers. Steps are
    those of the optimizer, not batches. Only the first process of a distributed run measures.

    Parameters
    ----------
    objective
        What to measure. Its model is the `LightningModule`, or the network inside it.
    **options
        Passed to `Monitor`: `every`, `out`, `examples`, `tol`, `max_products`, `checkpoints`,
        `overwrite`, `method`, `alarms` and `tensorboard`.

    Attributes
    ----------
    monitor
        The `Monitor`, once training has begun. Its `result` has the records, and
        `alarms` the alarms.

    Examples
    --------
    >>> import lightning
    >>> class Classifier(lightning.LightningModule):
    ...     def __init__(self, network):
    ...         super().__init__()
    ...         self.network = network
    ...     def training_step(self, batch):
    ...         return F.cross_entropy(self.network(batch[0]), batch[1])
    ...     def configure_optimizers(self):
    ...         return torch.optim.SGD(self.parameters(), lr=0.1)
    >>> callback = MonitorCallback(objective, every=2)
    >>> trainer = lightning.Trainer(
    ...     max_steps=4, callbacks=[callback], accelerator="cpu", barebones=True
    ... )
    >>> trainer.fit(Classifier(model), iter([data] * 4))
    >>> callback.monitor.result.step.values.tolist()
    [0, 2, 4]
    """

    def __init__(self, objective: ObjectiveLike, **options: Unpack[MonitorOptions]) -> None:
        self.objective, self.options = objective, options
        self.monitor: Monitor | None = None
        self._loss: Any = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Start the monitor, at the step from which training goes on."""
        if len(trainer.optimizers) != 1:
            raise BasinscopeError(
                f"The module has {len(trainer.optimizers)} optimizers, and the callback follows "
                "one. Make a Monitor for each, and call its step() in training_step."
            )

        def log(record: Record, step: int) -> None:
            for logger in trainer.loggers:
                logger.log_metrics(record, step)

        # To hear first that training has ended: averaging callbacks then swap the weights.
        trainer.callbacks = sorted(trainer.callbacks, key=lambda callback: callback is not self)
        if trainer.is_global_zero:
            optimizer, step = trainer.optimizers[0], trainer.global_step
            self.monitor = Monitor(
                self.objective, optimizer, start_step=step, log=log, **self.options
            )

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, *_: Any) -> None:
        """Count the optimizer's steps, look for alarms, and record if that is due."""
        if not self.monitor:
            return
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor):  # Lightning has divided it by the batches of one step.
            self._loss = loss.detach() + (0 if self._loss is None else self._loss)
        if steps := trainer.global_step - self.monitor.steps:
            loss, self._loss = self._loss, None
            self.monitor.step(loss, steps=steps)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        """Stop watching, without a last record."""
        if self.monitor:
            self.monitor.__exit__(type(exception))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """Record the last step."""
        if self.monitor:
            self.monitor.close()
