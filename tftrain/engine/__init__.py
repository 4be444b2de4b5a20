"""The compiled steps: loss, metrics, updates, the guard and replicas."""
