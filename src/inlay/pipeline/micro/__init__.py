"""From a network to an int8 TFLite file, compiled for a microcontroller's NPU."""
