"""A classifier head for class ids that are many, far apart or not known in advance."""
