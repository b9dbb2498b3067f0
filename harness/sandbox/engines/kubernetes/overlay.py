"""Lays a user's part of a manifest over Farhand's."""

from typing import Any


def merge(base: Any, overlay: Any) -> Any:
    """Objects merge by key, and lists of named objects by name. Null removes; all else replaces."""
    if isinstance(overlay, dict):
        merged = dict(base) if isinstance(base, dict) else {}
        for key, value in overlay.items():
            merged[key] = merge(merged.get(key), value)
        return {key: value for key, value in merged.items() if value is not None}
    if _is_named(base) and _is_named(overlay):
        known = {item["name"] for item in base}
        changes = {item["name"]: item for item in overlay}
        changed = [merge(item, changes.get(item["name"], {})) for item in base]
        return changed + [item for item in overlay if item["name"] not in known]
    return overlay


def _is_named(items: Any) -> bool:
    return isinstance(items, list) and all(
        isinstance(item, dict) and isinstance(item.get("name"), str) for item in items
    )
