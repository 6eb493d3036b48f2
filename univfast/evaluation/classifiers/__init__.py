"""What is fitted to frozen features: the probes, their heads, and the classifiers of episodes."""
