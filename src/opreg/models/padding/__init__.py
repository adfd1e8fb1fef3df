"""Running a model on its real tokens alone.

`stack.py` is the way in: it swaps the model that holds the layers. `survey.py` shows that tokens
meet only in attention, `dropping.py` makes the packed call, and `padded.py` stands for its results.
"""
