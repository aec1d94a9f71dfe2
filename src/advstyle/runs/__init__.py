"""What a run keeps on disk. Everything is JSON or safetensors, so reading a run executes nothing from it."""
