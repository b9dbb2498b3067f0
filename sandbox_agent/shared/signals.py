"""Linux's numbers for signals, which a host on another system cannot take from its own `signal` module."""

import re

_NAMES = (
    *("HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE"),
    *("ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ"),
    *("VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS"),
)
_REAL_TIME = {"RTMIN": 34, "RTMAX": 64}


def signal_number(name: str) -> int:
    """Read a signal as Docker does: "SIGTERM", "term", "15" or "SIGRTMIN+3". Raises ValueError otherwise."""
    plain = name.upper().removeprefix("SIG")
    number = 0
    if plain in _NAMES:
        number = _NAMES.index(plain) + 1
    elif match := re.fullmatch(r"(RTMIN|RTMAX)([+-][0-9]+)?", plain):
        number = _REAL_TIME[match[1]] + int(match[2] or 0)
    elif plain.isdecimal():
        number = int(plain)
    if not 1 <= number <= _REAL_TIME["RTMAX"]:
        raise ValueError(f"{name!r} is not a signal")
    return number
