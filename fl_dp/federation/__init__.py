"""`PrivateClient`, `PrivateFedAvg`, and the engines that run them."""
