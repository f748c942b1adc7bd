"""The words in the tables of outliers."""

BRIGHT, DARK, DEAD = "bright", "dark", "dead core"
ACCEPTED, REJECTED = "accepted", "rejected"
