"""A position in the plan as a small JSON object, with enough beside it to refuse the wrong plan."""

from collections.abc import Mapping
from typing import Any

from feedline.errors import ConfigError
from feedline.plan.plan import PLAN_VERSION

STATE_VERSION = 1


def encode_state(position: int, steps: int, identity: Mapping[str, Any]) -> dict[str, Any]:
    """`identity` holds everything that decides the global batches."""
    epoch, step = divmod(position, steps)
    versions = {"format_version": STATE_VERSION, "plan_version": PLAN_VERSION}
    return {**versions, "epoch": epoch, "step": step, "plan": dict(identity)}


def decode_state(state: Mapping[str, Any], steps: int, identity: Mapping[str, Any]) -> int:
    """The position, counted in steps through all epochs."""
    for key, newest in (("format_version", STATE_VERSION), ("plan_version", PLAN_VERSION)):
        if _number(state, key) > newest:
            raise ConfigError(f"the state has {key} {state[key]}, and this feedline knows {newest}. Upgrade feedline.")
    saved = state.get("plan")
    if not isinstance(saved, Mapping):
        raise _not_a_state("plan")
    check_identity(saved, identity, "the state belongs to another stream of batches", "without the state")
    if _number(state, "step") >= steps:
        raise _not_a_state("step")
    return _number(state, "epoch") * steps + _number(state, "step")


def check_identity(saved: Mapping[str, Any], current: Mapping[str, Any], problem: str, fresh_start: str) -> None:
    """Refuse what was saved under other settings, and name each one that differs."""
    keys = [key for key in {**current, **saved} if saved.get(key) != current.get(key)]
    if differences := "; ".join(f"{key} was {saved.get(key)!r} and is now {current.get(key)!r}" for key in keys):
        raise ConfigError(f"{problem}: {differences}. Go back to what it was saved with, or start {fresh_start}.")


def _number(state: Mapping[str, Any], key: str) -> int:
    value = state.get(key) if isinstance(state, Mapping) else None
    if not isinstance(value, int) or not 0 <= value < 2**31:
        raise _not_a_state(key)
    return value


def _not_a_state(key: str) -> ConfigError:
    return ConfigError(f"this is not a pipeline state: `{key}` is missing or wrong. Pass what state_dict() returned.")
