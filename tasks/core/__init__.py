"""What all stages share: jobs, settings, progress and stopping."""
