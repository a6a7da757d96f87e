"""The package's version. setup.py reads it from here, and the schema records it. Both are numbers and dots only."""

VERSION = "0.2.0"

#: The oldest version that works correctly on this version's schema. Older ones stop with an error.
OLDEST_SERVED = "0.2.0"
