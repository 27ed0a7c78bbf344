"""What a checkpoint holds of an optimizer besides tensors: its class and its learning rate."""

from __future__ import annotations

import copy
import warnings
from typing import Any

from .._paddle import paddle
from .._paddle.optimizers import schedule_of
from .manifest import as_json


def describe(optimizer: Any) -> dict[str, Any]:
    schedule = schedule_of(optimizer)
    return {
        "type": type(optimizer).__name__,
        "learning_rate": float(optimizer.get_lr()),
        "schedule_type": None if schedule is None else _kind(schedule),
        "schedule": None if schedule is None else schedule.state_dict(),
    }


def check(optimizer: Any, saved: dict[str, Any] | None) -> list[str]:
    """Raise unless the optimizer can take what was saved. Returns what to warn of."""
    kind, schedule = type(optimizer).__name__, schedule_of(optimizer)
    if saved is None or saved["type"] != kind:
        found = "no optimizer" if saved is None else saved["type"]
        raise ValueError(f"the checkpoint holds the state of {found}; expected {kind}")
    if schedule is not None:
        _require_same_kind(schedule, saved)
        return []
    rate = saved.get("learning_rate", (saved["schedule"] or {}).get("last_lr"))
    if rate is None or (rate == optimizer.get_lr() and saved["schedule"] is None):
        return []
    source = "" if saved["schedule"] is None else ", from a schedule"
    return [
        f"the checkpoint was saved at a learning rate of {rate}{source}, but the optimizer keeps"
        f" its own, {optimizer.get_lr()}. Call set_lr to change it."
    ]


def restore(optimizer: Any, saved: dict[str, Any]) -> None:
    if (schedule := schedule_of(optimizer)) is not None:
        schedule.set_state_dict(saved["schedule"])


def _require_same_kind(schedule: Any, saved: dict[str, Any]) -> None:
    if saved["schedule"] is None:
        raise ValueError(
            "the checkpoint holds no learning-rate schedule, but the optimizer has one"
        )
    found = saved.get("schedule_type")  # version 1 does not say
    if found not in (None, _kind(schedule)) or not _takes(schedule, saved["schedule"]):
        raise ValueError(
            f"the checkpoint's learning-rate schedule is {found or 'of another kind'}, with the"
            f" state {saved['schedule']}, which the optimizer's {_kind(schedule)} does not take."
            " To change the schedule, load with a constant rate and then call set_lr_scheduler."
        )


def _takes(schedule: Any, state: dict[str, Any]) -> bool:
    """Try the state, and put the schedule's own back."""
    own = copy.deepcopy(schedule.state_dict())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            schedule.set_state_dict(copy.deepcopy(state))
            return bool(_names(as_json(schedule.state_dict())) == _names(state))
        except Exception:  # a schedule of the user's own can fail in any way
            return False
        finally:
            schedule.set_state_dict(own)


def _names(state: Any) -> Any:
    return {key: _names(one) for key, one in state.items()} if isinstance(state, dict) else None


def _kind(schedule: Any) -> str:
    """Its class, with those of the schedules that it wraps, as a warm-up does."""
    kind = paddle.optimizer.lr.LRScheduler
    inner = [_kind(one) for one in vars(schedule).values() if isinstance(one, kind)]
    return type(schedule).__name__ + (f"({', '.join(inner)})" if inner else "")
