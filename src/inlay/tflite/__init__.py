"""TFLite files to graphs and back, without TensorFlow."""
