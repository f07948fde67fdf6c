"""Products whose rows belong to groups, each with its own weight: `ragged_dot`, and the parts that experts share."""
