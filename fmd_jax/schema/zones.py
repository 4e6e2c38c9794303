"""What follows a time in text: an offset from UTC, or the name of a zone."""

import datetime
import re
import zoneinfo

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from jaxtyping import Int

from fmd_jax.data import numbers

Stamps = Int[np.ndarray, " row"]
SECOND = 10**9
_SUFFIX = (
    r"^(?P<time>.{8,}?:\d\d(?:\.\d+)?(?: ?[AaPp][Mm])?)"
    r"(?P<suffix>(?: ?(?:Z|[A-Z]{3,5}|[-+]\d\d?(?::?\d\d)?|\[?[A-Z]\w+/[\w/+-]+\]?))+)$"
)


def split(texts: numbers.Texts) -> tuple[pd.Series, pd.Series]:
    """Each text without its suffix, and the suffix, which is empty if it has none."""
    parts = pc.extract_regex(texts, _SUFFIX)
    times = pc.coalesce(pc.struct_field(parts, "time"), texts)
    return times.to_pandas(), pc.struct_field(parts, "suffix").fill_null("").to_pandas()


def stated_offset(suffix: str) -> int | None:
    """Seconds ahead of UTC, if the suffix says; a name such as CST does not."""
    if match := re.search(r"([-+])(\d\d?):?(\d\d)?(?!\d)", suffix):
        return int(f"{match[1]}60") * (60 * int(match[2]) + int(match[3] or 0))
    return 0 if suffix.strip() in ("Z", "UTC", "GMT") else None


def to_wall(stamps: Stamps, zone: str) -> Stamps:
    """What the clocks of `zone` show at these moments of UTC."""
    return pd.to_datetime(stamps, utc=True).tz_convert(zoneinfo.ZoneInfo(zone)).tz_localize(None).as_unit("ns").asi8


def to_utc(stamps: Stamps, zone: str) -> Stamps:
    """The inverse of `to_wall`. An hour that comes twice is the first; one that is skipped moves forward."""
    moments = pd.to_datetime(stamps)
    return moments.tz_localize(zoneinfo.ZoneInfo(zone), np.ones(len(stamps), bool), "shift_forward").as_unit("ns").asi8


def _offsets_in(zone: str, examples: dict[str, datetime.datetime]) -> dict[str, int] | None:
    offsets = {}
    for suffix, moment in examples.items():
        local = moment.replace(tzinfo=zoneinfo.ZoneInfo(zone))
        offsets[suffix] = int((local.utcoffset() or datetime.timedelta()).total_seconds())
        if stated_offset(suffix) != offsets[suffix] and suffix.strip() != local.tzname():
            return None
    return offsets if len(set(offsets.values())) == len(offsets) else None


def explain(wall: Stamps, suffixes: pd.Series) -> tuple[str, dict[str, int]] | None:
    """A zone whose changes to summer time give every one of these suffixes, and the offset of each."""
    middles = pd.Series(wall).groupby(suffixes.to_numpy()).quantile(0.5, interpolation="lower")
    examples = {str(suffix): pd.Timestamp(stamp).floor("s").to_pydatetime() for suffix, stamp in middles.items()}
    # The shortest names are the general ones, such as CET.
    for zone in sorted(zoneinfo.available_timezones(), key=lambda name: (len(name), name)):
        offsets = _offsets_in(zone, examples)
        if offsets and (to_wall(wall - suffixes.map(offsets).to_numpy(np.int64) * SECOND, zone) == wall).all():
            return zone, offsets
    return None
