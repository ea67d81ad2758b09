"""Tables of trees."""
