"""The box stages and their parts."""
