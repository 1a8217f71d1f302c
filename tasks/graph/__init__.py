"""The jobs that a configuration describes, and what is done with them all: plan, check, clean."""
