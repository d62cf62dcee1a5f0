"""Hash functions, the hashed TensorDict map, and the prefix tree that stands on it."""
