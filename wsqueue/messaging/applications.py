"""Where this process's Flask and Django applications keep their queues, for the pytest plugin to empty them."""

#: The DSN and the schema of each.
locations: set[tuple[str, str]] = set()
