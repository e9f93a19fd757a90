"""OpenAI's /v1/responses. It keeps no state."""
