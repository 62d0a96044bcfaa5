# Text as UTF-8 bytes, unless a tokenizer is named. See docs/data.md.
path: null              # a file, a folder, a glob or a .bin/.idx pair; null: Python's standard library
blend: null             # in place of path, several corpora with their shares of the tokens: [0.7, web, 0.3, code]
validation_path: null   # a corpus to validate on; null: a part of the training data is held out
validation_share: 0.05  # the size of that part
format: auto            # by each file's name and first bytes. Or text, json, csv, tsv (without quoting), parquet, arrow
every_file: false       # true: also read READMEs, test splits and copies
text_field: text        # the key or column that holds a record's text
tokenizer: null         # a Hugging Face tokenizer's name or folder; null: bytes
cache_dir: null         # where tokenized corpora are kept; null: the user's cache folder
sequence_length: 128    # in tokens
document_masks: false   # true: attention and positions restart at each document
