"""Questions about a search: why not this text, how two differ, and whether `generate` agrees."""
