"""What takes more than one frame."""
