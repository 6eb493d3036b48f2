"""Few-shot, zero-shot and open-set recognition."""
