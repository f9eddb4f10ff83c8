"""`engine=batched`: a whole cohort trains at once, and only the sum of its releases is formed."""
