"""Messages in; reasoning, text and tool calls out."""
