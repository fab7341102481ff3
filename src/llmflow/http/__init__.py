"""An HTTP/1.1 server and client on httptools. Knows nothing of language models."""
