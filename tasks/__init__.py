"""The work of each stage, free of any orchestrator."""
