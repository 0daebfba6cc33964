"""The integration tests, and the helpers that the packages' own tests share with them.

This file makes `import tests` find this folder, and not the `tests` that tosa-tools installs.
"""
