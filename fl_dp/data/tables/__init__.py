"""Tables: their formats, their schemas and their encoding as inputs."""
