"""Local descriptors on a dense grid: SIFT, HOG and colour."""
