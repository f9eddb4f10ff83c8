"""`PrivacyMod` and `PrivateStrategy`, for a user's own Flower app."""
