"""The simulations on which the fibre network is trained."""
