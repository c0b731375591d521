"""The names of the built-in objectives."""

# Each objective's module, and the input that an arm must have for it to apply.
OBJECTIVES = {"blind": "captions", "contrastive": "images", "caption": "images", "replay": "corpus", "siglip": "images"}
OBJECTIVES |= {"token_contrastive": "images", "imagine": "images", "distill": "captions", "balance": "captions"}
OBJECTIVES |= {"say": "a later stage", "instruct": "a later stage"}
ON_BY_DEFAULT = ("blind", "contrastive", "caption", "replay")
