"""Organisations, teams and keys. No I/O and no clock."""
