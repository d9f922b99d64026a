"""Reasoning and tool calls: reading them in a model's output, and grammars that enforce them."""
