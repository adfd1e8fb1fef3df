"""What losses other than the plain cross-entropy are made of, in one reading of the logits.

A row's *scores* have gradients, and its *statistics* have none. Both are zero for an ignored row.
`reference.py` names them.
"""
