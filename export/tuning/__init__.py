"""`export --tune`: drops the arithmetic that a data set does not need. `search.py` is the entry."""
