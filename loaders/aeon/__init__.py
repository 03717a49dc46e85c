"""A loader with the configuration and the batches of aeon's."""
