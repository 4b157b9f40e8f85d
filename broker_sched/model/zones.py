"""Time zones as people write them."""

import difflib
import functools
import re
import zoneinfo

_OFFSET = re.compile(r"(?:utc|gmt)?_?([+-])_?(\d\d?)(?::?(\d\d))?")
_EXAMPLE = "name a city, like Europe/Berlin or America/Los_Angeles"


@functools.cache
def _zones() -> dict[str, str]:
    return {name.lower(): name for name in sorted(zoneinfo.available_timezones() - {"localtime"})}


def read_zone(name: str) -> str:
    """The exact name of a time zone, however its case and spaces were typed."""
    wanted = name[:100].strip().lower().replace(" ", "_")
    if (found := _zones().get(wanted)) is None:
        raise ValueError(f"unknown timezone {name[:100]!r}; {_advice(wanted)}")
    return found


def _advice(wanted: str) -> str:
    """Suggests only a zone that is surely the one meant: a similar name may be hours away."""
    if offset := _OFFSET.fullmatch(wanted):
        sign, hours, minutes = offset[1], int(offset[2]), int(offset[3] or 0)
        fixed = _zones().get(f"etc/gmt{'-' if sign == '+' else '+'}{hours}")
        if fixed and not minutes:
            return (
                f"{_EXAMPLE}, or write {fixed} for UTC{sign}{hours} all year (its sign is reversed)"
            )
        return _EXAMPLE
    places = {low: zone for low, zone in _zones().items() if "/" in low and "etc/" not in low}
    same_city = [low for low in places if low.endswith(f"/{wanted.rpartition('/')[2]}")]
    close = same_city or difflib.get_close_matches(wanted, places, n=1, cutoff=0.9)
    return f"did you mean {places[close[0]]!r}?" if close else _EXAMPLE
