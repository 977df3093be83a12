"""Python imports this first in every process of a script under diagnosis, since its folder leads PYTHONPATH.

The probe is attached only once the script has imported torch itself, after whatever variables it sets for torch.
"""

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

HERE = os.path.dirname(os.path.abspath(__file__))
PACKAGE = os.path.dirname(os.path.dirname(HERE))


class _AfterTorch:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # a library may only be asking whether torch is there
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            sys.meta_path.remove(self)
            execute(module)
            importlib.import_module("runsleuth.diagnose.sandbox.inside").after_torch()
            _attach_probe()

        spec.loader.exec_module = exec_module
        return spec


def _attach_probe() -> None:
    """Attach the probe, or leave word of why not. The script's `import torch` must not fail on our account."""
    from runsleuth.diagnose.plan import note_probe_failure

    try:
        importlib.import_module("runsleuth.diagnose.attaching").attach()
    except Exception as error:
        note_probe_failure(error)


def _load(spec: Any) -> None:
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _start() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]
    _load(importlib.util.spec_from_file_location("runsleuth", os.path.join(PACKAGE, "__init__.py")))
    importlib.import_module("runsleuth.diagnose.sandbox.inside").before_script()
    sys.meta_path.insert(0, _AfterTorch())
    if shadowed := importlib.machinery.PathFinder.find_spec("sitecustomize"):
        _load(shadowed)


_start()
