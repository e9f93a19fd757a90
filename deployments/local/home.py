"""The temporary folder through which `rayloom serve` and its replicas, on one machine, talk.

They do not use Ray for this, because it must work while Ray is starting or broken.
"""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Home:
    folder: Path

    @property
    def failure_note(self) -> Path:
        """An engine that cannot start writes why here."""
        return self.folder / "failure"

    @property
    def ready_note(self) -> Path:
        """The driver makes this file once every deployment is running."""
        return self.folder / "ready"

    @property
    def haproxy_socket(self) -> Path:
        """HAProxy takes commands on this Unix socket, which `haproxy.sh` names too."""
        return self.folder / "haproxy"
