"""Comparing variants of a config over several seeds."""
