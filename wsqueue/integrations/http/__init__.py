"""What the adapters for requests and httpx share: reading rate-limit headers, and sending under a limiter."""
