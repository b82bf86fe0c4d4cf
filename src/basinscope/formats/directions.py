"""The direction files of tomgoldstein/loss-landscape (Li et al., 2018)."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import Tensor, nn

from basinscope.errors import BasinscopeError
from basinscope.formats.atomic import PathLike
from basinscope.formats.hdf5 import numbers, reading, writing
from basinscope.formats.marks import DIRECTIONS, maker_of, mark
from basinscope.formats.ownership import require_replaceable

_GROUPS = ("xdirection", "ydirection")
Direction = dict[str, Tensor]


def read_directions(path: PathLike, model: nn.Module) -> tuple[Direction, Direction]:
    """Read the two directions of a loss surface from a file of tomgoldstein/loss-landscape.

    The file has no names. Its tensors follow `parameters()` or `state_dict()`, and their number
    tells which. Integer buffers, which cannot move along a direction, are left out.

    Parameters
    ----------
    path
        The HDF5 file, with the groups `xdirection` and `ydirection`.
    model
        The model whose names and shapes the directions have.

    Returns
    -------
    tuple of dict
        The x and the y direction as state dicts, which `surface` takes as its `directions`.

    Examples
    --------
    >>> from basinscope.formats.directions import read_directions
    >>> _ = bs.surface(objective, points=2, save_directions="directions.h5")
    >>> x, y = read_directions("directions.h5", model)
    >>> x["1.weight"].shape
    torch.Size([16, 64])
    """
    with reading(path) as file:
        for group in _GROUPS:
            if not isinstance(file.get(group), h5py.Group):
                raise BasinscopeError(
                    f"{path} has no group {group!r}. A surface needs a direction file of "
                    "loss-landscape with two directions, which that tool writes when given --y."
                )
        x, y = (_read_direction(file[group], model) for group in _GROUPS)
    return x, y


def write_directions(
    directions: Sequence[Mapping[str, Tensor]],
    model: nn.Module,
    path: PathLike,
    *,
    overwrite: bool = False,
) -> None:
    """Write directions as a file for the `--dir_file` of tomgoldstein/loss-landscape.

    The file follows `parameters()`. If a direction moves a buffer it follows `state_dict()`, and
    that tool then needs `--dir_type states`.

    Parameters
    ----------
    directions
        A list of one or two state dicts. A name that is left out does not move.
    model
        The model that gives the order of the tensors.
    path
        The HDF5 file to write. It replaces directions that basinscope wrote.
    overwrite
        Whether to replace any other file as well.

    Examples
    --------
    >>> from basinscope.formats.directions import read_directions, write_directions
    >>> write_directions([{"1.bias": torch.ones(16)}, second], model, "directions.h5")
    >>> x, y = read_directions("directions.h5", model)
    >>> float(x["1.bias"].sum()), float(x["1.weight"].abs().sum())
    (16.0, 0.0)
    """
    if isinstance(directions, Mapping) or len(directions) not in (1, 2):
        raise BasinscopeError("directions must be a list of one or two state dicts.")
    state = _state(model)
    for direction in directions:
        _check_fit(direction, state)
    buffers = state.keys() - dict(model.named_parameters(remove_duplicate=False)).keys()
    moves_buffers = any(d[name].any() for d in directions for name in buffers & d.keys())
    layout = state if moves_buffers else dict(model.named_parameters())
    arrays = {}
    for group, direction in zip(_GROUPS, directions, strict=False):
        # A tied tensor has several names, and moves if any of them does.
        by_tensor = {id(state[name]): step for name, step in direction.items()}
        for index, tensor in enumerate(layout.values()):
            step = by_tensor.get(id(tensor), torch.zeros(tensor.shape))
            dtype = torch.promote_types(step.dtype, torch.float32)
            arrays[f"{group}/{index}"] = step.detach().to("cpu", dtype).numpy()
    require_replaceable(path, lambda file: _is_own(file, arrays), overwrite=overwrite)
    with writing(path) as stream, h5py.File(stream, "w") as file:
        file.attrs["comment"] = mark(DIRECTIONS)
        file.update(arrays)


def _is_own(path: Path, arrays: Mapping[str, np.ndarray]) -> bool:
    """Marked as ours, or else the same directions, so that nothing is lost."""
    if maker_of(path) == DIRECTIONS:
        return True
    with suppress(BasinscopeError), reading(path) as file:
        return set(file) <= {name.partition("/")[0] for name in arrays} and all(
            np.array_equal(numbers(file, name, array.size), array) for name, array in arrays.items()
        )
    return False


def _state(model: nn.Module) -> dict[str, Tensor]:
    state = model.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def _check_fit(direction: Mapping[str, Tensor], state: dict[str, Tensor]) -> None:
    for name, step in direction.items():
        if name not in state:
            raise BasinscopeError(f"A direction has {name!r}, which the model does not.")
        if step.shape != state[name].shape:
            raise BasinscopeError(
                f"{name} is {tuple(step.shape)} in a direction and "
                f"{tuple(state[name].shape)} in the model."
            )


def _read_direction(group: h5py.Group, model: nn.Module) -> Direction:
    path = group.file.filename
    parameters, state = dict(model.named_parameters()), _state(model)
    # Batch norm had no counter before PyTorch 0.4.1, when many of these files were made.
    older = {name: t for name, t in state.items() if not name.endswith("num_batches_tracked")}
    layout = next((each for each in (parameters, state, older) if len(each) == len(group)), None)
    if layout is None:
        raise BasinscopeError(
            f"{path} does not fit the model: it has {len(group)} tensors, and the model has "
            f"{len(parameters)} parameters and {len(state)} entries in its state dict."
        )
    direction = {}
    for index, (name, tensor) in enumerate(layout.items()):
        shape = getattr(group.get(str(index)), "shape", None)
        if shape != tuple(tensor.shape):
            raise BasinscopeError(
                f"{path} does not fit the model: tensor {index} is {shape} in the file, and "
                f"{name} is {tuple(tensor.shape)} in the model."
            )
        if tensor.is_floating_point():
            values = numbers(group, str(index), tensor.numel())
            if not np.isfinite(values).all():
                raise BasinscopeError(f"In {path}, the direction of {name} is not finite.")
            wide = tensor.dtype == torch.float64
            direction[name] = torch.from_numpy(values.astype(np.float64 if wide else np.float32))
    return direction
