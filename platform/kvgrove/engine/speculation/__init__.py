"""Speculative decoding with drafts from the context, earlier replies and grammars."""
