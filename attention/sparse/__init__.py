"""Block-sparse attention: score blocks of keys with a small index, and read the best."""
