"""How often a sampling search has an outcome: exactly where its tree tells, and estimated beyond."""
