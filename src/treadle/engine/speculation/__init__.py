"""Speculative decoding. Before a step, a drafter guesses a sequence's next tokens, and the step checks them.

A guessed token is called a draft, and takes one row of the step. It is accepted if the model draws that same token and
has accepted the drafts before it. Each accepted draft gives the sequence one more token from that step. So drafts
change only the speed, never an answer, and every estimate in this package may be rough.

`drafter.py` is the interface, with `ngram.py`, `draft_model.py` and `predictor.py` behind it. The last two share
`chains.py`. Lookup is in `lookup.py`, and `history.py` keeps earlier requests for it. `budget.py` decides which drafts
are worth their rows, from what `estimates.py` and `row_costs.py` have learnt.
"""
