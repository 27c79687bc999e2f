"""Files to columns, with each row's file and line."""
