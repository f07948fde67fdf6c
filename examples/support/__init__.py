"""What the examples share: the command line, meshes, processes, the training step and checkpoints."""
