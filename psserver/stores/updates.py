"""The functions by which a server applies a push, found by name among its own and those installed beside it.

Each is called as `function(values, state, pushed, **parameters)` on the float32 rows of one push, and changes
`values` and `state` in place.
"""

from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import entry_points

import numpy as np

from psembed.errors import InputError, require

ENTRY_POINTS = "psembed.updates"

Update = Callable[[np.ndarray, np.ndarray, np.ndarray], None]


def add(values: np.ndarray, state: np.ndarray, pushed: np.ndarray) -> None:
    values += pushed


def sgd(values: np.ndarray, state: np.ndarray, pushed: np.ndarray, *, rate: float) -> None:
    require(rate > 0, "`rate` is positive")
    values -= rate * pushed


def adagrad(values: np.ndarray, state: np.ndarray, pushed: np.ndarray, *, rate: float, epsilon: float = 1e-8) -> None:
    """The state is each entry's sum of squared gradients; the step is rate / sqrt(epsilon + state)."""
    require(rate > 0 and epsilon > 0, "`rate` and `epsilon` are positive")
    require(state.shape == values.shape, "the state is as wide as the table")
    state += pushed * pushed
    values -= rate * pushed / np.sqrt(epsilon + state)


def proximal(
    values: np.ndarray, state: np.ndarray, pushed: np.ndarray, *, rate: float, l1: float = 0, l2: float = 0
) -> None:
    """A gradient step, then the proximal operator of rate * (l1 * |x| + l2 * x * x / 2)."""
    require(l1 >= 0 and l2 >= 0, "`l1` and `l2` are 0 or more")
    sgd(values, state, pushed, rate=rate)
    values -= np.clip(values, -rate * l1, rate * l1)
    values /= 1 + rate * l2


BUILT_IN: dict[str, Callable[..., None]] = {"sum": add, "sgd": sgd, "adagrad": adagrad, "proximal": proximal}


def load_update(name: str, parameters: Mapping[str, float]) -> Update:
    """The named function with its parameters. It raises nothing but InputError, and so cannot end a server's call."""
    function = partial(BUILT_IN.get(name) or _installed(name), **parameters)

    def update(values: np.ndarray, state: np.ndarray, pushed: np.ndarray) -> None:
        try:
            with np.errstate(all="ignore"):  # the store checks the result
                function(values, state, pushed)
        except Exception as error:
            raise InputError(f"the update function {name!r} failed: {str(error)[:500] or repr(error)}") from None

    return update


def _installed(name: str) -> Callable[..., None]:
    """The name only selects among what the server's own packages declare; it is never imported."""
    declared = entry_points(group=ENTRY_POINTS)
    if name not in declared.names:
        known = ", ".join(sorted({*BUILT_IN, *declared.names}))
        raise InputError(
            f"this server has no update function {name[:100]!r}, only {known}; "
            f"install a package that declares it in the entry-point group {ENTRY_POINTS} on every server"
        )
    try:
        return declared[name].load()
    except Exception as error:
        raise InputError(f"the update function {name!r} could not be loaded: {str(error)[:500]}") from None
