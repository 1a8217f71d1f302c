"""Scoring forecasts and super-resolved fields."""
