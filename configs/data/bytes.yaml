# Text as UTF-8 bytes.
path: null  # a text file, a JSON Lines file or a folder of them; null: Python's standard library
text_field: text
sequence_length: 128
validation_share: 0.05
