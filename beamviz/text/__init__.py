"""Write texts, numbers and values for a reader. These functions know nothing about searches."""
