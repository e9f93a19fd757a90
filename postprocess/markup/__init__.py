"""What a chat model marks in its text: reasoning and tool calls."""
