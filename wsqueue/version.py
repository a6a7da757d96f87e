"""The package's version. setup.py reads it from here, and the schema records it. Both are numbers and dots only."""

VERSION = "0.2.0"

#: The oldest version that works correctly on this version's schema. Older ones stop with an error. Raise it
#: when a release changes a table or a function in a way that the Python code of earlier releases cannot follow.
OLDEST_SERVED = "0.2.0"
