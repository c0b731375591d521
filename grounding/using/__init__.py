"""Using a model that sees: embeddings, retrieval, indexes, search, classification and captions."""
