"""k-means and EM on the mixture kernels, for the layers and the estimators alike."""
