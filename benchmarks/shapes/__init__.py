"""Real models' shapes with random weights, cut to a few layers so that a run stays short."""
