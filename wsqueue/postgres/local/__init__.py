"""A private PostgreSQL in a folder, run from the binaries that the machine has."""

from wsqueue.postgres.local.server import LocalServer

__all__ = ["LocalServer"]
