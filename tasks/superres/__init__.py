"""One super-resolution model per channel, and the synthetic years that they make."""
