"""The runtimes that run a TFLite file on the CPU, as a microcontroller's firmware would."""
