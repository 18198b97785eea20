"""What runs in each training process. It imports torch, and never Ray."""
