"""Face detection: box losses, the networks and their training, and finding faces in photos."""
