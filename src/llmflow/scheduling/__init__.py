"""Reservations, Fair Tree and routing. No I/O: values and the time go in, a decision comes out."""
