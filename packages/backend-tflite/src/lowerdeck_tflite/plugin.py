"""The entry point through which Lowerdeck finds this backend."""

LOWERDECK_INTERFACE = 2
LOWERDECK_BACKEND = "lowerdeck_tflite.target:BACKEND"
