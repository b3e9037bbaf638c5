"""What a job does. Everything here works from Python, without the command."""

__version__ = "0.1.0"
