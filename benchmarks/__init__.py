"""Times univfast against its peers: `python -m benchmarks.run --help`."""
