"""The stored settings of the prompt cache, their history, and purges."""
