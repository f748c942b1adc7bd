"""From the cores' values to a posterior: the models, their moves and the chains."""
