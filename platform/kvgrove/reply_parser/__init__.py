"""Splits a chat reply into reasoning, content and tool calls.

The gateway runs the parser to write the reply. The engine runs it on the same text, to know when
a stop string has matched and when reasoning has used up its budget.
"""
