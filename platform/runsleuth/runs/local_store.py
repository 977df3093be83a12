"""Reads and rewrites the URI of an MLflow store that lies on this machine: a SQLite file, or a folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

SQLITE = "sqlite:///"
FILE = "file://"
URI_KEY = "trackers.mlflow.tracking_uri"


def tracking_uri(experiment: Mapping[str, Any]) -> str:
    """Return the URI that an experiment gives MLflow, or empty text if it gives none."""
    value: object = experiment
    for key in URI_KEY.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value if isinstance(value, str) else ""


def store_path(uri: str) -> Path | None:
    """Return the absolute path that a URI names, or None if it names none, as a server's does."""
    if uri.startswith(f"{SQLITE}/"):
        return Path(uri.removeprefix(SQLITE).partition("?")[0])
    if uri.startswith(f"{FILE}/"):
        return Path(unquote(uri.removeprefix(FILE)))
    return None


def with_store_path(uri: str, path: Path) -> str:
    """Return the URI of the same kind of store, with the same options, at another path."""
    if not uri.startswith(SQLITE):
        return path.as_uri()
    _, mark, options = uri.partition("?")
    return f"{SQLITE}{path}{mark}{options}"
