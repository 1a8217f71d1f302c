"""The recipes, each in the module of its name."""
