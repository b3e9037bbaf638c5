"""What every pipeline needs: its Job, configs, errors, safe writes and progress."""
