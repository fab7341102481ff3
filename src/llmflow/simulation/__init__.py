"""A model of vLLM's scheduler, and that model behind vLLM's HTTP interface."""
