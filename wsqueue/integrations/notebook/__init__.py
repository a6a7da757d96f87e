"""Jupyter: objects shown as tables, live rates, progress bars, and cells that replace what they started before."""

from typing import TYPE_CHECKING

from wsqueue.core import lazy
from wsqueue.integrations.notebook.frontend import stop_all

__all__ = ["Watch", "stop_all", "watch"]

# Every program imports this package, and not every one needs the database driver.
if TYPE_CHECKING:
    from wsqueue.integrations.notebook.live import Watch, watch
else:
    __getattr__, __dir__ = lazy.attributes(globals(), dict.fromkeys(["Watch", "watch"], f"{__name__}.live"))
