"""Content keys, and the stage functions that the workflow's rules and the lazy loader call."""
