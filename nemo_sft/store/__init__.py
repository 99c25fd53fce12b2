"""Examples on disk: the cache, its shards and index, the Dataset view, packed files."""
