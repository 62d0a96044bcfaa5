"""The trainer's settings: their types, their ranges, and the layout over ranks that follows from them."""
