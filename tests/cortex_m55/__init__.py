"""Builds a folder of C into firmware for a Cortex-M55, and runs that under QEMU."""
