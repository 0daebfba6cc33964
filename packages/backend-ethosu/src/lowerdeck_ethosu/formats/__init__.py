"""The formats that hold the NPU's command streams, together with the work left on the CPU."""
