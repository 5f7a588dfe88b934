"""What no paper would mention. Nothing here imports a top-level file."""

VERSION = "0.2.0"
