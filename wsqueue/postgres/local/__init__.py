"""A private PostgreSQL in a folder, run from the binaries that the machine has."""
