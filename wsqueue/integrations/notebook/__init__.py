"""Jupyter: objects shown as tables, live rates, progress bars, and cells that replace what they started before."""

from wsqueue.integrations.notebook.frontend import stop_all
from wsqueue.integrations.notebook.live import Watch, watch

__all__ = ["Watch", "stop_all", "watch"]
