"""From shapes to a plan of batches. This package sees integers only."""
