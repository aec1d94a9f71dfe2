"""Networks, their weights, and the preprocessing that they expect."""
