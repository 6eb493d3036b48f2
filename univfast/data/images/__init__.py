"""The one way from a file or an array to a network's input."""
