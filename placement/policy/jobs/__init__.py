"""What every reader of another trainer's job needs. The readers are in `trainers`."""
