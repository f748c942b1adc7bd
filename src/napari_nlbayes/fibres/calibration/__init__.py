"""From a probe's pictures to a value for each core."""
