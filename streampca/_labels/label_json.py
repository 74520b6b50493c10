"""Labels that no array store has a type for, such as intervals and periods, as tagged JSON."""

import datetime
from decimal import Decimal
from typing import Any

import cftime
import numpy as np
import pandas as pd


def tagged(label: Any) -> Any:
    if isinstance(label, np.datetime64 | np.timedelta64):
        label = pd.Timestamp(label) if isinstance(label, np.datetime64) else pd.Timedelta(label)
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, tuple):
        return ["tuple", *map(tagged, label)]
    if pd.isna(label) is True:
        return None
    if isinstance(label, datetime.datetime):
        return ["time", label.isoformat(), label.tzinfo and str(label.tzinfo)]
    if isinstance(label, cftime.datetime):
        return ["cftime", label.calendar, *label.timetuple()[:6], label.microsecond]
    if isinstance(label, pd.Period):
        return ["period", label.ordinal, label.freqstr]
    if isinstance(label, pd.Interval):
        return ["interval", tagged(label.left), tagged(label.right), label.closed]
    if isinstance(label, datetime.timedelta):
        return ["span", pd.Timedelta(label).isoformat()]
    if isinstance(label, bytes):
        return ["bytes", label.hex()]
    for tag, kind in (
        ("date", datetime.date),
        ("clock", datetime.time),
        ("decimal", Decimal),
        ("float", float),
    ):
        if isinstance(label, kind):
            return [tag, str(label)]
    return label if isinstance(label, int | str) else str(label)


def untagged(stored: Any) -> Any:
    if not isinstance(stored, list):
        return np.nan if stored is None else stored
    return _READERS[stored[0]](*stored[1:])


def _time(text: str, zone: str | None) -> pd.Timestamp:
    try:
        return pd.Timestamp(text).tz_convert(zone) if zone else pd.Timestamp(text)
    except (KeyError, ValueError):  # A zone with no standard name keeps its offset.
        return pd.Timestamp(text)


_READERS: dict[str, Any] = {
    "tuple": lambda *items: tuple(map(untagged, items)),
    "time": _time,
    "cftime": lambda calendar, *parts: cftime.datetime(*parts, calendar=calendar),  # type: ignore[misc]
    "period": lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    "interval": lambda left, right, closed: pd.Interval(untagged(left), untagged(right), closed),
    "span": pd.Timedelta,
    "bytes": bytes.fromhex,
    "date": datetime.date.fromisoformat,
    "clock": datetime.time.fromisoformat,
    "decimal": Decimal,
    "float": float,
}
