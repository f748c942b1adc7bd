"""The words in the outlier table."""

BRIGHT, DARK, DEAD = "bright", "dark", "dead core"
ACCEPTED, REJECTED = "accepted", "rejected"
