# Text as UTF-8 bytes, unless a tokenizer is named. See docs/data.md.
path: null  # text or JSON Lines (a file or a folder), or a .bin/.idx pair; null: Python's standard library
blend: null  # in place of path, several corpora with their shares of the tokens: [0.7, web, 0.3, code]
validation_path: null  # a corpus to validate on; null: validation_share of the training data is held out
document_masks: false  # true: attention and positions restart at each document
text_field: text
sequence_length: 128
validation_share: 0.05
tokenizer: null  # a Hugging Face tokenizer's name or folder; null: bytes
cache_dir: null  # where tokenized corpora are kept; null: the user's cache folder
