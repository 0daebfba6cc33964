"""Gets an `ExportedProgram`, by running `torch.export` on a module or by loading a `.pt2` file."""
