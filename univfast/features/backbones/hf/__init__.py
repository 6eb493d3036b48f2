"""Networks from `transformers`, which is an extra and is imported only to load one."""
