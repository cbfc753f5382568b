"""Finds a matrix in a checkpoint, in whichever format it is stored. A module reads one format."""
