"""HCL's native syntax, without variables or functions. It knows nothing of the gateway."""
