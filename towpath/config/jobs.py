"""The rules for a job's `schedule` and `timezone`."""

from typing import Annotated
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSimError
from pydantic import AfterValidator, Field

from towpath.spec.schedule import next_tick

_FORM = 'write minute, hour, day, month and weekday, like "0 3 * * *"'


def _schedule(text: str) -> str:
    try:
        next_tick(text, "UTC", 0)
    except CronSimError as error:
        raise ValueError(f"is no cron schedule ({str(error).lower()}); {_FORM}") from None
    except StopIteration:
        raise ValueError(f"never comes; {_FORM}") from None
    return text


def _timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(f"{name!r} is no time zone; write one like Europe/Berlin") from None
    return name


Cron = Annotated[str, Field(max_length=200), AfterValidator(_schedule)]
Timezone = Annotated[str, Field(max_length=64), AfterValidator(_timezone)]
