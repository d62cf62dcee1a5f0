"""The answers that a search keeps and a file holds. Each has fields, a text, an HTML form and `to_dict`."""
