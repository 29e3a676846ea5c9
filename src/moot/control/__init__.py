"""Tasks, controllers and the loop that drives them."""
