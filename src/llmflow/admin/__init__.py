"""Admin operations and their API."""
