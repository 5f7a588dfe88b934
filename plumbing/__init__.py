"""What no paper would mention. Nothing here imports a top-level file."""
