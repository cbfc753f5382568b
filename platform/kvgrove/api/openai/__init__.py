"""OpenAI's API: chat completions, completions, Responses and models."""
