"""Station reports and cyclone best tracks, against which forecasts are verified."""
