"""The debugger env as text, for language models: as tools, through a chat endpoint, and over OpenEnv."""
