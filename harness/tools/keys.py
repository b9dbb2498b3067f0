"""Turns keys as a model writes them, such as `:wq<Enter>` or `<C-c>`, into a terminal's bytes."""

import re

# The cursor keys are in the form that full-screen programs ask for. Line editors take either form.
_NAMED = {
    **dict.fromkeys(("enter", "return", "cr"), "\r"),
    **dict.fromkeys(("esc", "escape"), "\x1b"),
    **dict.fromkeys(("backspace", "bs"), "\x7f"),
    "tab": "\t",
    "s-tab": "\x1b[Z",
    "space": " ",
    "lt": "<",
    "up": "\x1bOA",
    "down": "\x1bOB",
    "right": "\x1bOC",
    "left": "\x1bOD",
    "home": "\x1bOH",
    "end": "\x1bOF",
    "delete": "\x1b[3~",
    "pageup": "\x1b[5~",
    "pagedown": "\x1b[6~",
    **{f"f{number}": f"\x1bO{letter}" for number, letter in enumerate("PQRS", 1)},
    **{f"f{number}": f"\x1b[{code}~" for number, code in enumerate((15, 17, 18, 19, 20, 21, 23, 24), 5)},
}
_PAUSE_AFTER = ("\x1b", "\x03", "\x1a")
"""Keys that follow Escape at once read as one longer key. After Ctrl-C or Ctrl-Z, a prompt must come."""
_KEY = re.compile(
    r"<(?: (?:c|ctrl|control)[-+](?P<control>[a-z@\[\\\]^_]) | (?:m|a|alt)[-+](?P<alt>[!-~])"
    r"   | (?P<name>[a-z0-9-]{2,9}) )> | \r?\n",
    re.IGNORECASE | re.ASCII | re.VERBOSE,
)


def encode_keys(keys: str) -> list[bytes]:
    """Return the bytes for some keys, in bursts that a person would type with a pause between.

    A line break is Enter, and `<…>` that names no key stays as it is.
    """
    bursts: list[list[str]] = [[]]
    position = 0
    for key in _KEY.finditer(keys):
        sent = _encode_key(key)
        bursts[-1] += keys[position : key.start()], sent
        position = key.end()
        if sent in _PAUSE_AFTER and position < len(keys):
            bursts.append([])
    bursts[-1].append(keys[position:])
    return ["".join(burst).encode() for burst in bursts]


def _encode_key(key: re.Match[str]) -> str:
    if key["control"]:
        return chr(ord(key["control"]) & 0x1F)
    if key["alt"]:
        return f"\x1b{key['alt']}"
    return _NAMED.get((key["name"] or "enter").lower(), key[0])
