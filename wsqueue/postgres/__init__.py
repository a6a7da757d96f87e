"""What the queue, the ingest and the limiter need of PostgreSQL, whatever they store in it."""
