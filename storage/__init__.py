"""Variables, grids, periods, and everything that is kept under a run's root."""
