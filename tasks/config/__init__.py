"""The configuration and its loading. It imports nothing heavy, so that a mistake is refused at once."""
