"""Look, then say: a teacher looks at all the images of each noun, and the text tower learns to say what it saw."""
