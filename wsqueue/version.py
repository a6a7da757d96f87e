"""The package's version. setup.py reads it from here, and the schema records it."""

VERSION = "0.2.0"
