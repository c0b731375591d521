"""Using a finished model: text evaluation, embeddings, retrieval, search, classification and captions."""
