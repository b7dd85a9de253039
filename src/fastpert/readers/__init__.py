"""One reader per source format. Each returns a table and knows nothing of graphs."""
