"""A gateway and its engines in virtual time."""
