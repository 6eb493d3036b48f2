"""What classes mean: hierarchies, WordNet and word vectors."""
