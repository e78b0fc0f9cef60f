"""A classifier head for very many classes, sparse ids, or classes not known in advance."""
