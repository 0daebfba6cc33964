"""From IR operators to XNNPACK nodes, each with the rules under which that is right."""
