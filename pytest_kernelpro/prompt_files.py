"""Where prompts and replies lie. `kernelpro pr` loads every command with no pytest, so this imports nothing."""

# In the report folder.
PROMPT_FOLDER = "prompts"
PROMPT_SUFFIX, REPLY_SUFFIX = ".prompt.md", ".reply.md"
