"""Labelled image sets: the forms that they are stored in, their labels, splits and leaks."""
