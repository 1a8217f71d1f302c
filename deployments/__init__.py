"""Presets and service files."""
