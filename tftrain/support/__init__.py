"""Small tools that need no TensorFlow."""
