"""The model that the trainer builds, its optimizer, and its Hugging Face counterpart."""
