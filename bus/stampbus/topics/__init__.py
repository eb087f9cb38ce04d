"""Topics: a publication is copied into the ordinary queue of each subscriber."""
