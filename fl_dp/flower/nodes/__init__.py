"""A deployment: real SuperNodes under their policies, and their server."""
