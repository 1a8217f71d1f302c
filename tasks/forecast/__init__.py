"""Running a finished forecaster."""
