"""Consuming a queue."""
