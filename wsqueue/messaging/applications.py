"""Where this process's Flask and Django applications keep their queues, for the pytest plugin to empty them."""

#: The identity of the DSN, and the schema, of each.
locations: set[tuple[object, str]] = set()
