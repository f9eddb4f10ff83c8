"""Fresh copies of the user's objects, so that no state passes from one unit to the next."""
