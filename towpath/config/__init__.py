"""App specs and daemon settings: the one reader of what users write."""
