"""What administrators can do, with no HTTP in it. `Admin` runs these functions.

One that takes a `Change` or a `Reading` runs inside a transaction, so several can make up one. Each asks
for permission before it says whether its target exists, and the place of an unknown target is the proxy's:
only someone who could act on any name learns which names there are.
"""
