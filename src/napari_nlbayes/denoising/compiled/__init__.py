"""The tuned CPU path. Each module has a plain torch twin of the same name one level up."""
