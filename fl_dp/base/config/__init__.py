"""The config's schema, and its composition from Hydra overrides."""
