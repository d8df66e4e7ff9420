"""The OpenAI-compatible HTTP API, and its web page."""
