"""A compiled model as a folder of C, for every backend that writes one."""
