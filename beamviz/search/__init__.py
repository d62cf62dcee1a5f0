"""Step, seek and fork: join a model, a strategy and a record."""
