"""What a run found, its review, its tables and its folder."""
