"""A finished model: building, loading, exporting and rolling it out."""
