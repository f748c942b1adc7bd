"""From napari's layers to stacks, and back."""
