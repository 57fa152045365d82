"""Terminal, JSON, HTML and Markdown output."""
