"""Imports the numbers and conditions that are known only at run time.

`sizes` converts dynamic sizes, and `scalars` the other symbolic numbers, such as the result of
`.item()`. `data_sizes` defines the sizes that a tensor's values decide. `conditions` computes
comparisons of all those as boolean tensors. `assertions` turns the model's own assertions into
`check` nodes, and `guards` does the same for what `torch.export` assumed about the input sizes.
"""
