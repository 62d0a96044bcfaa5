# Text as UTF-8 bytes.
path: null  # a text file, a JSON Lines file or a folder of them; null: Python's standard library
text_field: text
sequence_length: 128
validation_share: 0.05
tokenizer: null  # a Hugging Face tokenizer's name or folder; null: bytes
cache_dir: null  # where tokenized corpora are kept; null: the user's cache folder
