"""What a matmul does with its accumulator, on either chip: store it plainly, or compute a formula of it first."""
