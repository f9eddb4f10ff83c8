"""Fresh copies of the user's objects, through which nothing passes from one unit to the next."""
