"""Prefect's server and worker, and what a run shows in its UI."""
