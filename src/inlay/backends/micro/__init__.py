"""What the back ends share whose compiler takes an int8 TFLite file, for a microcontroller. It is no vendor itself."""
