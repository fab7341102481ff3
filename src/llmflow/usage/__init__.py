"""Token counts, their cost, and the record of a request."""
