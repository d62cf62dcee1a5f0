"""What a search writes down. Figures, the widget, tables and saved files read this and never the model."""
