"""Finds the code that an experiment names as `module:Name` or `./file.py:Name`: a wrapper, a network or a callback.

Only names travel to other processes. Each imports the code for itself, from its shipped copy if it has one.
"""

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

from runsleuth.cluster.shipped import path_on_node
from runsleuth.envs.tuples import call_with_tuples
from runsleuth.envs.user_modules import USER_MODULES
from runsleuth.errors import InputError, WorkError, one_line
from runsleuth.files import user_path
from runsleuth.variables import with_variables

GYMNASIUM_ERROR_SUFFIX = " was raised from the environment creator"  # The rest of that message names our internal id.
MAIN_MODULE = "__main__"


class NamedPart(TypedDict):
    """A class or function by name, and the keyword arguments for it."""

    id: str
    config: dict[str, Any]


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Report a failure in the user's own code as bad input."""
    try:
        yield
    except (InputError, WorkError) as error:
        raise InputError(f"{subject}: {error}") from error
    except SystemExit as error:
        raise InputError(f"{subject}: it called sys.exit({error.code!r})") from error
    except Exception as error:
        raise InputError(f"{subject}: {one_line(error).partition(GYMNASIUM_ERROR_SUFFIX)[0]}") from error


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _import_module(name: str) -> Any:
    here = Path.cwd()  # `python` would look here, but an installed command does not
    package = name.partition(".")[0]
    if (here / package).is_dir() or (here / f"{package}.py").is_file():
        USER_MODULES.enter(here)
    USER_MODULES.add_path(here)
    with nullcontext() if name in sys.modules else USER_MODULES.importing():
        return importlib.import_module(name)


def _import_file(path: Path) -> Any:
    name = f"{path.stem}_{_short_hash(str(path))}"
    USER_MODULES.enter(path.parent)  # for the file's own imports of its neighbours
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec
        assert spec.loader
        with USER_MODULES.importing():
            sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                with suppress(OSError):  # Python would reuse stale bytecode after a quick edit of the same size.
                    os.unlink(importlib.util.cache_from_source(path))
                raise
            # As `import` does. At exit, its globals are then finalised while the modules that they use still work.
            sys.modules[name] = sys.modules.pop(name)
    return sys.modules[name]


def import_source(source: str) -> Any:
    """Import a module by its name, or by the path of its file."""
    with blaming(f'cannot import "{source}"'):
        if source.endswith(".py"):
            return _import_file(path_on_node(user_path(source)).resolve())
        return _import_module(source)


def remedy_for_main(name: str) -> str:
    """Say what to do about a stored run whose code was defined in a script or notebook that is not running now."""
    return (
        "If a run was trained with it in another script or notebook, move it to a file of its own, "
        f'and replace "{MAIN_MODULE}:{name}" with "/path/to/file.py:{name}" in that run\'s run.json.'
    )


def find_part(kind: str, part_id: str) -> Any:
    """Return the class or function that an id names. `kind` is what messages call it, such as "wrapper"."""
    source, _, name = part_id.rpartition(":")
    if not (source and name):
        raise InputError(f'the {kind} "{part_id}" must be named as my_module:Name or ./my_file.py:Name')
    with blaming(f'the {kind} "{name}"'):
        module = import_source(source)
        found = getattr(module, name, None)
    if not callable(found):
        nearest = get_close_matches(name, [key for key in dir(module) if key != name], n=1)
        hint = f' Did you mean "{nearest[0]}"?' if nearest else ""
        if source == MAIN_MODULE:
            hint += f" {remedy_for_main(name)}"
        raise InputError(f'the {kind} "{name}" is not a class or function of {source}.{hint}')
    return found


def make_part(kind: str, part: NamedPart, *arguments: Any) -> Any:
    """Call a named class or function with `arguments`, and then its config."""
    maker = find_part(kind, part["id"])
    with blaming(f'cannot make the {kind} "{part["id"]}"'):
        return call_with_tuples(partial(maker, *arguments), with_variables(part["config"]), maker)
