"""What every pipeline needs: its place in the job, errors, safe writes and progress."""
