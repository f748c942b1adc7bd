"""The words in the tables of outliers."""

BRIGHT, DARK, CLUMP, DEAD = "bright", "dark", "clump", "dead core"
ACCEPTED, REJECTED = "accepted", "rejected"
