"""How a run was kept from the user's files, and what that left unprotected."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

MOST_NAMED = 3


@dataclass(frozen=True)
class Isolation:
    """The mode that ran. `kernel` is overlays in a mount namespace, and `python` is the weaker mode."""

    mode: Literal["kernel", "python"]
    caches: list[str]  # download caches, which are really written
    refuses_writes: bool = True  # whether a write that works under plain Python can fail here
    read_only: list[str] = field(default_factory=list)  # what the user may write, and no overlay could cover
    copy: str = ""  # the folder that stands for / in the weaker mode
    writable: list[str] = field(default_factory=list)  # where the weaker mode lets the script write
    fence: str | None = None  # what makes the kernel refuse other writes in the weaker mode
    reason: str = ""  # why the weaker mode ran

    def save(self, path: Path) -> None:
        """Write it as JSON, for the command and the script's processes to read."""
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: Path) -> "Isolation":
        """Read what `save` wrote."""
        return cls(**json.loads(path.read_text()))

    def real_path(self, path: str) -> str:
        """Return the user's own path for one in the working copy."""
        return path.removeprefix(self.copy) or "/"

    def describe(self) -> str:
        """Say in one line which mode ran and what it left unprotected."""
        unprotected = ["the network", "devices", *self.caches]
        if self.mode == "kernel":
            how = "kernel. The script's writes went to a throwaway overlay."
            if self.read_only:
                how += f" Read-only: {name_some(self.read_only)}."
        else:
            refused = f"{self.fence} refused writes" if self.fence else "Python's own writes were refused"
            how = f"python, the weaker mode ({self.reason}). The script ran in a copy of its folder, and {refused}"
            how += " elsewhere."
            if self.fence:
                unprotected += ["/dev/shm", "the permissions and times of files outside the copy"]
            else:
                unprotected += ["/dev/shm", "ANY FILE that native code or another program writes by its absolute path"]
        return f"Isolation: {how} Not protected: {', '.join(unprotected)}."


def name_some(names: list[str], most: int = MOST_NAMED) -> str:
    """List the first few names, and count the rest."""
    shown = ", ".join(names[:most])
    hidden = len(names) - most
    return f"{shown} and {hidden} more" if hidden > 0 else shown
