"""What `wsqueue status`, the dashboard and the metrics show: a snapshot of the database, and its problems."""
