# Text as UTF-8 bytes, unless a tokenizer is named. See docs/data.md.
path: null  # text or JSON Lines (a file or a folder), or a .bin/.idx pair; null: Python's standard library
text_field: text
sequence_length: 128
validation_share: 0.05
tokenizer: null  # a Hugging Face tokenizer's name or folder; null: bytes
cache_dir: null  # where tokenized corpora are kept; null: the user's cache folder
