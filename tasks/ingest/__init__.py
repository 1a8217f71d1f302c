"""From a source's files or services to an archive."""
