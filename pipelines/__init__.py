"""What a job does. Everything here works from Python, without the command."""
