"""What a model writes back: its formats for calls and reasoning, their parser and grammars."""
