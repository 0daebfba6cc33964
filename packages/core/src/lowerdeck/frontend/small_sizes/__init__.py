"""Decides whether a compiled method may accept a dynamic size of 0 or 1.

`torch.export` traces a dynamic size as if it were at least 2. It records no guard for a branch, a
`squeeze()` or a slice that would behave differently at 0 or 1, so the trace proves nothing there.
`comparison` runs PyTorch and the imported graph at those sizes. For a program whose module is gone,
`source_scan` also looks for such branches in the model's source files.
"""
